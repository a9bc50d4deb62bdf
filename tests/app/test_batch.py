"""`batch` on small labs, with repositories that fail, hang or ask for a password."""

import json
import os
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pexpect
import psutil
import pytest

from migrate_ddp.migration import pipeline
from migrate_ddp.results import Evidence, Verification
from migrate_ddp.verify import machine
from migrate_ddp.verify.checks import Checks
from tests.app.helpers import BROKEN, COMMAND, FIXED, cli, commit, git, report_of, snapshot, write
from tests.app.lab import TRAINING, UNSAFE, is_over, on_branch, program, stand_in_gh, wait_for, with_remote

OUTPUT = Path("migrate-ddp-batch")


def lab(*names):
    return [commit(Path("lab", name).absolute(), {"loss.py": BROKEN}) for name in names]


def batch(*arguments):
    status, summary = report_of("batch", *arguments)
    return status, {result["name"]: result for result in summary["repositories"]}


def column(results, key):
    return {name: result[key] for name, result in results.items()}


def verifying_by(monkeypatch, verify):
    """Puts a function in the place of verification. The workers are forked, so they see it too."""

    def migrate(job, _verify, draft, original=pipeline.migrate):
        verdict = verify(job)
        monkeypatch.setattr(
            Verification, "impossible", lambda _: Verification((Evidence("tests", verdict, "."),))
        )
        return original(job, False, draft)

    monkeypatch.setattr(pipeline, "migrate", migrate)


def test_the_summary_groups_by_outcome_and_links_to_each_report(monkeypatch):
    repositories = lab("passed", "not verified", "failed", "unsafe", "clean", "trains")
    commit(repositories[5], TRAINING)
    commit(repositories[3], {"net.py": UNSAFE})
    commit(repositories[4], {"loss.py": FIXED})
    git(write(Path("lab/empty"), {"a.py": ""}), "init")
    verdicts = {"passed": "passed", "failed": "failed"}
    verifying_by(monkeypatch, lambda job: verdicts.get(job.repository.top.name, "not verified"))
    before = list(map(snapshot, repositories))
    result = cli("batch", "lab", "absent")
    summary = json.loads((OUTPUT / "summary.json").read_text())
    assert (result.exit_code, summary["version"]) == (2, 1)
    assert summary["groups"] == {
        "failed": ["empty", "failed", "absent"],
        "needs a hand": ["unsafe"],
        "converted but not verified": ["trains"],
        "fixed but not converted": ["not verified"],
        "verified": ["passed"],
        "nothing to do": ["clean"],
    }
    assert all(text in result.stdout for text in ("Failed (3)", "has no commits yet", "net.py:"))
    reports = [it["report"] for it in summary["repositories"] if not it["error"]]
    assert [(OUTPUT / it).exists() and it in result.stdout for it in reports] == [False] + [True] * 5
    assert list(map(snapshot, repositories)) == before
    assert [cli("batch", f"lab/{name}").exit_code for name in ("passed", "unsafe", "failed")] == [0, 1, 1]


def test_a_rerun_redoes_only_what_changed_and_moves_no_branch():
    _, edited, deleted, configured = lab("same", "edited", "deleted", "configured")
    batch("lab", "--no-verify")
    first = git(edited, "rev-parse", "migrate-ddp")
    commit(edited, {"more.py": BROKEN})
    git(deleted, "branch", "-D", "migrate-ddp")
    write(configured, {"pyproject.toml": "[tool.migrate-ddp]\ngpus = 4"})
    _, results = batch("lab", "--no-verify")
    assert [name for name, reused in column(results, "reused").items() if reused] == ["same"]
    assert list(column(results, "branch").values()) == ["migrate-ddp"] * 2 + ["migrate-ddp-2", "migrate-ddp"]
    assert git(edited, "rev-parse", "migrate-ddp") == first
    assert on_branch(edited, "more.py", "migrate-ddp-2") == FIXED


def test_a_verdict_does_not_pass_to_commits_that_were_added_later(tmp_path, monkeypatch):
    [project] = lab("a")
    calls, _ = stand_in_gh(tmp_path, monkeypatch), with_remote(project)
    verifying_by(monkeypatch, lambda _: "passed")
    assert batch("lab")[1]["a"]["outcome"] == "verified"
    git(project, "switch", "migrate-ddp")
    git(commit(project, {"loss.py": "raise SystemExit"}), "switch", "main")
    result = batch("lab", "--pr")[1]["a"]
    assert (result["outcome"], result["verdict"]) == ("fixed but not converted", "not verified")
    arguments, body = calls()[-1].values()
    assert "--draft" in arguments and body.startswith("The branch has changed since this report")


def test_a_later_verification_supersedes_the_stored_verdict(monkeypatch):
    [project] = lab("a")
    with monkeypatch.context() as patched:
        verifying_by(patched, lambda _: "failed")
        assert batch("lab")[1]["a"]["outcome"] == "failed"
    for verdict, outcome in (("not verified", "failed"), ("passed", "verified")):
        found = Verification((Evidence("tests", verdict, "."),))
        monkeypatch.setattr(Checks, "all", lambda *_, found=found: found)
        cli("verify", project)
        assert batch("lab")[1]["a"]["outcome"] == outcome
    # The first format of version 1 had none of these fields.
    for file in (*OUTPUT.glob(".batch/*.json"), project / ".git/migrate-ddp/migrate-ddp/verify/report.json"):
        stored = json.loads(file.read_text())
        for name in ("next_command", "command_source", "stand_ins"):
            stored.get("result", stored).pop(name, None)
        file.write_text(json.dumps(stored))
    os.utime(file, (2**31, 2**31))
    status, results = batch("lab")
    assert (status, results["a"]["verdict"], results["a"]["reused"]) == (0, "passed", True)


def test_a_branch_of_the_users_own_is_not_taken_for_ours():
    [project] = lab("a")
    git(project, "branch", "migrate-ddp")
    assert batch("lab", "--no-verify")[1]["a"]["branch"] == "migrate-ddp-2"
    assert on_branch(project, "loss.py") == BROKEN


def test_a_dry_run_writes_nothing(tmp_path):
    project, _, training = lab("a", "b", "c")
    commit(training, TRAINING)
    commit(project, {"net.py": UNSAFE})
    url = with_remote(commit(tmp_path / "far", {"loss.py": FIXED})).as_uri()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    status, results = batch("lab", url, "--dry-run", "--test", "touch ran")
    assert list(column(results, "outcome").values()) == [
        "needs a hand",
        "would be fixed",
        "would be converted",
        "nothing to do",
    ]
    assert (status, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}) == (1, before)


def test_a_hang_or_a_crash_costs_only_its_own_repository(monkeypatch):
    def verify(job):
        name = job.repository.top.name
        if name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hang":
            subprocess.run(["sh", "-c", "echo $$ > sleeper; exec sleep 100"])
        return {"fine": "passed"}[name]

    lab("bug", "crash", "fine", "hang")
    verifying_by(monkeypatch, verify)
    errors = column(batch("lab/bug", "lab/crash", "lab/fine")[1], "error")
    assert ("KeyError" in errors["bug"], "was killed" in errors["crash"], errors["fine"]) == (True, True, "")
    assert "stopped after 2 s (--time-limit)" in batch("lab/hang", "--time-limit=2")[1]["hang"]["error"]
    assert not Path("sleeper").exists() or is_over(int(Path("sleeper").read_text()))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_after_a_stop_nothing_is_left_running_and_a_rerun_goes_on(tmp_path, monkeypatch, stop):
    repositories = lab("a", "b", "c")
    monkeypatch.setenv("TMPDIR", str(write(tmp_path / "scratch", {".keep": ""})))
    wait = f"test -e '{tmp_path}/stopped' || {{ echo $$ > started; sleep 100; }}"
    entries = [
        "path = 'lab/a'\nverify = false",
        f'path = "lab/b"\ntest = "{wait}"',
        "path = 'lab/c'\nverify = false",
    ]
    write(tmp_path, {"lab.toml": "".join(f"[[repository]]\n{entry}\n" for entry in entries)})
    with subprocess.Popen([*COMMAND, "batch", "lab.toml", "--jobs=1"]) as tool:
        wait_for("scratch", "started", tool)
        Path("stopped").touch()
        started = [process.pid for process in psutil.Process(tool.pid).children(recursive=True)]
        tool.send_signal(stop)
    status, results = batch("lab.toml")
    assert (status, column(results, "reused")) == (0, {"a": True, "b": False, "c": False})
    assert all(map(is_over, started))
    assert [git(it, "branch").split() for it in repositories] == [["*", "main", "migrate-ddp"]] * 3
    assert (os.listdir("scratch"), list(tmp_path.rglob("*.lock"))) == ([".keep"], [])


def test_a_kill_between_the_branch_and_its_record_makes_no_second_branch():
    [project] = lab("a")
    batch("lab", "--no-verify")
    for record in (OUTPUT / ".batch").glob("*.json"):
        record.unlink()
    assert batch("lab", "--no-verify")[1]["a"]["branch"] == "migrate-ddp"
    assert git(project, "branch").split() == ["*", "main", "migrate-ddp"]


def test_no_two_verifications_share_a_real_gpu(monkeypatch):
    def verify(job):
        devices = os.environ["CUDA_VISIBLE_DEVICES"]
        Path(job.repository.top.name).write_text(devices)
        marks = [f"busy{name}" for name in devices.split(",") if name] or ["virtual"]
        subprocess.run(["sh", "-ec", 'mkdir "$@"; sleep 0.5; rmdir "$@"', "sh", *marks], check=True)
        return "passed"

    write(lab("a", "b", "c", "large")[-1], {"pyproject.toml": "[tool.migrate-ddp]\ngpus = 8"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,4,6,7")
    monkeypatch.setattr(machine, "probe", lambda *_, **__: machine.Equipment(True, "2.0", real_gpus=5))
    verifying_by(monkeypatch, verify)
    assert batch("lab", "--jobs=4")[0] == 0
    *real, virtual = (Path(name).read_text() for name in ("a", "b", "c", "large"))
    assert all(len(set(devices.split(",")) & set("13467")) == 2 for devices in real)
    assert virtual == ""


class PasswordServer(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic dXNlcjpodW50ZXIy":  # user:hunter2
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="lab"')
        return self.end_headers()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(PasswordServer, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


def test_in_a_terminal_no_password_is_asked_for_or_shown(project, server, tmp_path, monkeypatch):
    git(with_remote(commit(tmp_path / "good", {"loss.py": BROKEN})), "update-server-info")
    program(tmp_path, monkeypatch, "ssh", "#!/bin/sh\nread password < /dev/tty\nexit 255\n")
    program(tmp_path, monkeypatch, "dialog", "#!/bin/sh\nexec sleep 200\n")
    monkeypatch.setenv("GIT_ASKPASS", "dialog")
    urls = [f"http://user:hunter2@{server}/good.git", f"http://user:hunter3@{server}/wrong.git"]
    urls += [f"http://{server}/asks.git", f"http://hunter4@{server}/token.git", "git@127.0.0.1:by-ssh.git"]
    shown, status = pexpect.run(
        subprocess.list2cmdline([*COMMAND, "batch", "--no-verify", *urls]), withexitstatus=True, timeout=120
    )
    groups = json.loads((OUTPUT / "summary.json").read_text())["groups"]
    assert (status, groups["failed"]) == (2, ["wrong", "asks", "token", "by-ssh"])
    assert groups["fixed but not converted"] == ["good"]
    assert b"of 5 done" in shown
    assert not any(
        b"hunter" in text for text in [shown, *(it.read_bytes() for it in OUTPUT.rglob("*") if it.is_file())]
    )


def test_a_url_is_fetched_again_and_shared_once(tmp_path, monkeypatch):
    project = tmp_path / "paper"
    calls, remote = stand_in_gh(tmp_path, monkeypatch), with_remote(commit(project, {"loss.py": BROKEN}))
    batch(remote.as_uri(), "--no-verify")
    assert git(remote, "branch") == "* main"
    git(commit(project, {"more.py": BROKEN}), "push", "origin", "main")
    for _ in range(2):
        assert "pull/1" in batch(remote.as_uri(), "--no-verify", "--pr")[1]["paper"]["shared"]
    assert on_branch(remote, "more.py", "migrate-ddp-2") == FIXED
    assert [call["arguments"][1] for call in calls()] == ["list", "create"]


def test_a_folder_with_other_files_is_not_used_for_output():
    lab("a")
    assert "holds other files" in cli("batch", "lab", "--output", "lab/a").stderr
