import errno
import os
from itertools import count

import pytest

from migrate_ddp.errors import Refusal
from migrate_ddp.git import patch
from migrate_ddp.project import writing
from tests.app.helpers import git, write

SHAPES = {
    "plain.py": b"a\nold\nb\n",
    "crlf.py": b"a\r\nold\r\nb\r\n",
    "mixed.py": b"a\r\nold\nb\r",
    "cr.py": b"a\rold\rb\r",
    "bom.py": b"\xef\xbb\xbfold\n",
    "latin.py": b"# coding: latin-1\n# caf\xe9 \x85\nold\n",
    "form feed.py": b"a\x0cb\nold",
    'sub dir/"ü"\t\\.py': b"old\n",
}


def test_git_applies_the_patch_byte_for_byte(project):
    changes = {name: content.replace(b"old", b"new") for name, content in SHAPES.items()}
    changes |= {"added file.py": b"new\r\n", "empty.py": b""}
    git(write(project, SHAPES), "apply", stdin=patch.unified(SHAPES, changes))
    assert {name: (project / name).read_bytes() for name in changes} == changes


@pytest.fixture
def files(project):
    write(project, {"a.py": "a", "b.py": "b"})
    read = {project / "a.py": b"a", project / "b.py": b"b"}
    return read, {project / "a.py": b"A", project / "new.py": b"N", project / "b.py": b"B"}


def on_disk(project):
    return {file: file.read_bytes() for file in project.iterdir()}


def test_all_is_written_and_modes_are_kept(project, files):
    (project / "a.py").chmod(0o750)
    writing.apply(*files)
    assert on_disk(project) == files[1]
    assert (project / "a.py").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_nothing_is_written_whichever_call_fails(project, files, monkeypatch, function, failure):
    real = getattr(os, function)

    def failing_at(number):
        calls = count()

        def call(*arguments):
            if next(calls) == number:
                raise failure
            return real(*arguments)

        return call

    for number in range(100):
        monkeypatch.setattr(os, function, failing_at(number))
        try:
            writing.apply(*files)
        except (Refusal, KeyboardInterrupt):
            assert on_disk(project) == files[0]
        else:
            break
    assert number > 0, "no call failed"
    assert on_disk(project) == files[1]


@pytest.mark.parametrize(("name", "cause"), [("new.py", "in the way"), ("b.py", "changed by something else")])
def test_content_that_was_not_read_is_never_overwritten(project, files, name, cause):
    before = on_disk(write(project, {name: "precious"}))
    with pytest.raises(Refusal, match=cause):
        writing.apply(*files)
    assert on_disk(project) == before


def test_no_write_follows_a_link(project, files, tmp_path):
    (project / "new.py").symlink_to(tmp_path / "outside.py")
    with pytest.raises(Refusal, match="link"):
        writing.apply(*files)
    assert not (tmp_path / "outside.py").exists()


def test_the_support_file_is_in_place_before_any_file_that_imports_it(project, files, monkeypatch):
    real, order = os.replace, []
    monkeypatch.setattr(os, "replace", lambda old, new: (order.append(new.name), real(old, new)))
    writing.apply(files[0], files[1] | {project / "ddp_support.py": b""})
    assert order[0] == "ddp_support.py"
