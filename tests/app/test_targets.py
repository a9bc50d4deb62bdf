"""How the repositories of a batch are named."""

from pathlib import Path

import pytest

from migrate_ddp.batch.targets import Targets
from migrate_ddp.errors import Refusal
from tests.app.helpers import commit, write


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ("one", "two words", "a, #3", "group/one", "group/deep/four", "one/vendored")
    write(tmp_path / "lab", {f"{name}/.git": "" for name in names} | {"notes/a.py": "", ".cache/x/.git": ""})


def names(*arguments, files=(), **options):
    return [target.name for target in Targets(arguments, [Path(file) for file in files], options)]


def test_a_folder_stands_for_the_repositories_in_it(tmp_path):
    assert names("lab", "lab/one/") == ["a, #3", "four", "group/one", "lab/one", "two words"]
    assert Targets(["lab"], [], {}).passed_over == [tmp_path / "lab/notes"]


def test_a_subfolder_with_tracked_code_is_a_project_whatever_it_vendors(project):
    commit(project, {"paper/src/train.py": "", "clones/README": ""})
    write(project, {"paper/vendored/.git": "", "clones/a/.git": "", "clones/scratch.py": ""})
    assert names(str(project / "paper"), str(project / "clones")) == ["paper", "a"]


def test_a_list_as_people_type_it(tmp_path):
    lines = [
        "\ufeff# Our papers",
        "",
        "  - one  # the first",
        '2. "two words",',
        "a, #3",
        "~/lab/group/deep/four/",
        "https://example.invalid/x/five.git, git@example.invalid:x/six.git",
        "* <https://example.invalid/x/seven> (ask first)",
        "github.com/x/eight https://example.invalid/x/five/",
        "not there",
    ]
    write(tmp_path, {"lab/list.txt": "\r\n".join(lines).encode()})
    expected = ["one", "two words", "a, #3", "four", "five", "six", "seven", "eight", "not there"]
    assert names(files=["lab/list.txt"]) == names("lab/list.txt") == expected


def test_an_entry_beats_the_command_line_which_beats_the_defaults(tmp_path):
    text = """
        [defaults]
        gpus = 3
        test = "make test"

        [[repository]]
        path = "one"
        gpus = 8
        python = "envs/old"
        unsafe-fixes = true

        [[repository]]
        url = "https://user:secret@example.invalid/two.git"
        """
    first, second = Targets([], [write(tmp_path, {"lab/lab.toml": text}) / "lab/lab.toml"], {"gpus": 4})
    python = str(tmp_path / "lab/envs/old")
    assert first.options == {"gpus": 8, "test": "make test", "python": python, "unsafe_fixes": True}
    assert (second.options["gpus"], second.shown) == (4, "https://example.invalid/two.git")


@pytest.mark.parametrize(("language", "name"), [("text", "list.txt"), ("toml", "lab.toml")])
def test_the_manuals_examples_are_read(tmp_path, language, name):
    manual = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    write(tmp_path, {name: manual.partition(f"```{language}\n")[2].partition("```")[0]})
    assert names(name) == ["segmentation", "detector"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", "[[repos]]\npath = 'a'", r"must hold \[\[repository\]\]"),
        ("a.toml", "[[repository]]\ngpus = 2", "either a path or a url"),
        ("a.toml", "[[repository]]\npath = 'a'\ngpu = 2", "'gpu' is not a setting"),
        ("a.toml", "[[repository]]\npath = 'a'\nverify = 'no'", "true or false"),
        ("a.toml", "[[repository]]\npath = 'a'\n[[repository]]\npath = 'a'\ngpus = 4", "listed twice"),
        ("a.toml", "version = 2", "newer migrate-ddp"),
        ("a.txt", "lab".encode("utf-16"), "not UTF-8"),
        ("a.txt", "# nothing", "at least one"),
        pytest.param("a.txt", "a\n" * 600_000, "too large", id="large"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, content, cause):
    with pytest.raises(Refusal, match=cause):
        names(files=[write(tmp_path, {name: content}) / name])
