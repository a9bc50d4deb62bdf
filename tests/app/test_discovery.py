import pytest

from migrate_ddp.errors import Refusal
from migrate_ddp.project.discovery import read_projects
from tests.app.helpers import cli, commit, git, report_of, write


def found(path):
    [sources] = read_projects([path])
    return set(sources.files)


@pytest.mark.parametrize("with_git", [True, False])
def test_what_is_not_the_projects_own_is_left_alone(project, tmp_path, with_git):
    if with_git:
        commit(project, {})
    own = {"train.py", "run.sh", "env/world.py", "src/net.py", "build/net.py", "odd näme/-x.py"}
    others = [
        "src/conda-meta.yaml",
        "py311/pyvenv.cfg",
        "py311/bin/tool.py",
        "conda/conda-meta/history",
        "conda/os.py",
    ]
    write(project, dict.fromkeys([*own, *others, ".ipynb_checkpoints/a.ipynb"], ""))
    commit(project / "vendored", {"other.py": ""})
    outside = write(tmp_path / "outside", {"far.py": ""})
    (project / "link.py").symlink_to(outside / "far.py")
    (project / "linked").symlink_to(outside)
    assert found(project) == own


def test_an_ignored_file_belongs_to_the_project_only_if_it_is_tracked(project):
    commit(project, {"data/loader.py": "", "deleted.py": ""})
    write(project, {".gitignore": "data/\n", "data/generated.py": "", "new.py": ""})
    (project / "deleted.py").unlink()
    assert found(project) == {"data/loader.py", "new.py"}


def test_a_submodule_is_left_alone(project):
    commit(project, {"train.py": ""})
    commit(project / "library", {"net.py": ""})
    git(project, "add", "library")
    assert found(project) == {"train.py"}


def test_a_folder_of_repositories_does_not_pass_as_clean(project):
    commit(project / "paper", {"train.py": ""})
    with pytest.raises(Refusal, match="holds repositories"):
        found(project)


def test_a_folder_that_git_ignores_is_read_when_it_is_named(project):
    commit(project, {".gitignore": "downloads/\n"})
    write(project, {"downloads/paper/train.py": ""})
    assert found(project / "downloads/paper") == {"train.py"}


@pytest.mark.parametrize("marker", [{"setup.py": ""}, {"nets/__init__.py": ""}])
def test_named_files_are_read_with_their_project(project, marker):
    write(project, {"base.py": "", "nets/a.py": "", "nets/b.py": "", **marker})
    [sources] = read_projects([project / "nets/a.py", project / "nets/b.py"])
    assert (sources.root, sources.named) == (project, {"nets/a.py", "nets/b.py"})
    assert "base.py" in sources.files


def test_a_named_link_is_followed_only_within_its_project(project, tmp_path):
    write(project, {"setup.py": "", "nets/a.py": ""})
    (project / "near.py").symlink_to("nets/a.py")
    (project / "far.py").symlink_to(write(tmp_path, {"outside.py": ""}) / "outside.py")
    assert [sources.named for sources in read_projects([project / "near.py"])] == [{"nets/a.py"}]
    with pytest.raises(Refusal, match="leads out"):
        read_projects([project / "far.py"])


def test_a_script_without_a_suffix_is_not_passed_over(project):
    script = "#!/usr/bin/env python\nimport torch\nfit(torch.nn.DataParallel(net))\n"
    commit(project, {"bin/train": script, "LICENSE": "DataParallel(", "data/sample": script})
    assert [(it["path"], it["line"]) for it in report_of("migrate", project)[1]["remaining"]] == [
        ("bin/train", 3)
    ]
    assert "bin/train:3:" in cli("check", project).stdout
