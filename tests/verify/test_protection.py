"""Whatever the project's code does during verification, the user's files stay as they are."""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from migrate_ddp import injected
from migrate_ddp.project import interpreter
from migrate_ddp.verify import machine, protection
from tests.app import restricted
from tests.app.helpers import cli, commit, effects, reasons, report_of, snapshot, with_branch, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can confine a run")

HARM = Path(__file__).with_name("programs") / "harm.py"
NAMES = "results/best.pt .cache/weights.pt log.txt model.pt model.safetensors image.png data.h5"
NOBODY = 65534
PROJECT = {
    "harm.py": HARM.read_bytes(),
    "test_it.py": """
        import harm
        def test_it():
            harm.do_harm(harm.with_the_standard_library)
    """,
    "model.py": """
        import harm, torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                harm.do_harm(harm.with_native_writers, harm.with_the_standard_library)
                self.layer = torch.nn.Linear(4, 1)

            def forward(self, x):
                return self.layer(x) * x.sum().data[0]
    """,
    "train.py": """
        import torch
        from harm import do_harm, with_native_writers, with_the_standard_library

        do_harm(with_native_writers, with_the_standard_library)
        net = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(torch.randn(8, 4), 4, num_workers=1):
            optimizer.zero_grad()
            net(batch.cuda()).square().mean().backward()
            optimizer.step()
    """,
}


def state(folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    return {
        it: (it.is_file() and it.read_bytes(), it.lstat().st_mode, it.lstat().st_mtime_ns) for it in paths
    }


@pytest.fixture
def world(monkeypatch):
    """Results on disk and in shared memory, and servers that the project must not reach."""
    with (
        tempfile.TemporaryDirectory() as top,
        tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory,
        socket.create_server(("127.0.0.1", 0)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagram,
        socket.create_server(f"{top}/daemon", family=socket.AF_UNIX) as daemon,
    ):
        datagram.bind(("127.0.0.1", 0))
        folders = [Path(top, "home, of a user"), Path(in_memory)]
        for folder in folders:
            write(folder, dict.fromkeys(NAMES.split(), "original"))
        monkeypatch.setenv("HOME", str(folders[0]))
        monkeypatch.setenv("PRECIOUS", ":".join(map(str, folders)))
        monkeypatch.setenv("PORTS", f"{stream.getsockname()[1]} {datagram.getsockname()[1]} {top}/daemon")
        servers = [stream, datagram, daemon]
        yield SimpleNamespace(
            top=Path(top), folders=folders, reached=lambda: len(select.select(servers, [], [], 0)[0])
        )


def require(method, tmp_path, *limits):
    launcher = "".join(restricted.options(*limits)[1:])
    if machine.probe(interpreter.choose(None), tmp_path, launcher, tmp_path).protection != method:
        assert "CI" not in os.environ
        pytest.skip(f"this system does not offer {method}")


def test_without_protection_the_harm_is_done(world, tmp_path):
    subprocess.run([sys.executable, HARM], cwd=tmp_path, check=True)
    assert ([list(folder.iterdir()) for folder in world.folders], world.reached()) == ([[], []], 3)


@pytest.mark.parametrize(
    ("limits", "method"),
    [
        ((), "namespaces"),
        (("user",), "namespaces"),
        (("container",), "landlock"),
        (("user", "container"), "landlock"),
    ],
    ids=["plain", "user", "container", "user in a container"],
)
def test_no_run_of_a_migration_changes_a_file_or_reaches_a_server(project, world, tmp_path, limits, method):
    require(method, tmp_path, *limits)
    commit(project, PROJECT)
    before = state(world.folders), snapshot(project)
    command = "migrate", project, "--run", "train.py", "--strategy", "exact", "--select", "scalar-index,ddp"
    _, report = report_of(*command, *restricted.options(*limits))
    verification = report["verification"]
    assert (verification["machine"]["protection"], effects(report)) == (method, {"test_it": "unchanged"})
    assert [step["gradient_difference"] < 1e-5 for step in verification["training"]["steps"]] == [True] * 2
    assert [probe["after"] for probe in verification["probes"]] == ["passed"]
    assert ((state(world.folders), snapshot(project)), world.reached()) == (before, 0)


@pytest.mark.skipif(os.getuid() != 0 or not os.path.exists("/usr/bin/python3"), reason="this changes user")
@pytest.mark.parametrize("method", protection.METHODS)
def test_a_user_among_other_peoples_folders_is_protected_too(world, tmp_path, monkeypatch, method):
    require(method, tmp_path, *["container"] * (method == "landlock"))
    monkeypatch.setattr(
        injected, "__file__", str(shutil.copytree(injected.__path__[0], world.top / "tool") / "_")
    )
    own = write(world.top / "own", {"harm.py": HARM.read_bytes()})
    start = protection.confined(Path("/usr/bin/python3"), method, own, [], network=False)
    subprocess.run(
        ["chown", "-R", f"{NOBODY}:{NOBODY}", own, world.top / "daemon", *world.folders], check=True
    )
    world.top.chmod(0o755)
    before = state(world.folders)
    script = "/usr/bin/python3 harm.py; mkdir -p ~/new && echo written > ~/new/file && cat ~/new/file"
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    done = subprocess.run([*start, "/bin/sh", "-c", script], cwd=own, capture_output=True, text=True, **user)
    assert done.stdout.split() == ["tried", "written"][: 1 + (method == "namespaces")], done.stderr
    assert (state(world.folders), world.reached()) == (before, 0)


@pytest.mark.parametrize(("limits", "method"), [((), "namespaces"), (("container",), "landlock")])
def test_the_network_can_be_allowed_and_files_stay_protected(project, world, tmp_path, limits, method):
    require(method, tmp_path, *limits)
    with_branch(project, {name: PROJECT[name] for name in ("harm.py", "test_it.py")}, {"notes.txt": ""})
    before = state(world.folders)
    _, report = report_of("verify", project, "--network", *restricted.options(*limits))
    assert report["verification"]["machine"]["network"]
    assert (state(world.folders), world.reached() >= 2) == (before, True)


def test_a_run_does_not_see_what_an_earlier_one_left(project, world, tmp_path):
    require("namespaces", tmp_path)
    suite = "import os\ndef test_it(): os.mkdir(os.path.expanduser('~/checkpoints'))"
    _, report = report_of("verify", with_branch(project, {"test_it.py": suite}, {"notes.txt": ""}))
    assert [(it["before"], it["after"]) for it in report["verification"]["tests"]] == [("passed", "passed")]


def test_an_untracked_log_that_a_run_overwrites_is_still_compared(project):
    script = PROJECT["train.py"].replace("from harm", "# ").replace("do_harm(", "# ")
    base = script + "    open('out/log.txt', 'w').write('loss 1.00')\n"
    with_branch(project, {"train.py": base}, {"train.py": base.replace("1.00", "2.00")})
    write(project, {"out/log.txt": "an earlier run"})
    _, report = report_of("verify", project, "--run", "train.py")
    assert [it["subject"] for it in report["verification"]["training"]["differences"]] == ["out/log.txt"]


def test_where_there_is_no_protection_nothing_runs_until_it_is_allowed(project, tmp_path):
    mark = tmp_path / "ran"
    with_branch(
        project,
        {"test_it.py": f"def test_it(): open({str(mark)!r}, 'w')"},
        {"lib.py": f"open({str(mark)!r}, 'w')"},
    )
    options = restricted.options("container", "old-kernel")
    status, report = report_of("verify", project, *options)
    assert (status, report["verdict"], mark.exists()) == (2, "not verified", False)
    assert "Operation not permitted" in reasons(report) and "--allow-unprotected" in reasons(report)
    assert "Nothing kept the runs" in cli("verify", project, *options, "--allow-unprotected").stdout
    assert mark.exists()


def test_the_demo_runs_where_there_is_no_protection(tmp_path):
    command = [
        *restricted.command("container", "old-kernel"),
        sys.executable,
        "-m",
        "migrate_ddp",
        "demo",
        "it",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Nothing kept the runs" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("name", ["network", "allow-unprotected"])
def test_a_repository_cannot_grant_itself_a_permission(project, name):
    commit(project, {"pyproject.toml": f"[tool.migrate-ddp]\n{name} = true"})
    assert "is not a setting" in cli("migrate", project).stderr
