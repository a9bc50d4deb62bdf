"""A run that cannot train names the one thing that it lacks."""

import pytest

from tests.app.helpers import commit, git, reasons, report_of, with_branch, write

PARSER = """
import argparse, glob, os
parser = argparse.ArgumentParser()
parser.add_argument("--out", default="runs"), parser.add_argument("--list-file")
parser.add_argument("-d", "--data", default="./sets")
args = parser.parse_args()
"""


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("open(args.data + '/a.csv')", "`./sets/a.csv` is missing (train.py:7). --data points to it."),
        ("assert glob.glob(args.data + '/*.h5')", "--data points to it."),
        ("open('lists/a.txt')", "`lists/a.txt` is missing (train.py:7). No option points to it: train.py:7"),
        ("open(args.list_file)", "A path is missing (train.py:7): nothing is given for --list-file."),
        ("raise OSError('sets: No such file or directory')", "`sets` is missing (train.py:7). --data points"),
        ("glob.gone", "A release or build of `glob` that has `gone` is missing (train.py:7)."),
        ("argparse.FileType(old=1)", "A release of the library in which `FileType` takes `old` is missing"),
        ("def own(): pass\nown(old=1 / 1)", "first step: TypeError"),
        ("import absent", "The package `absent` is missing"),
        ("input('Overwrite? ')", "The script asks a question (train.py:7)."),
        (
            "import torch; torch.ones(1).cuda(2)",
            "A GPU is missing (train.py:7): the script uses more than 2.",
        ),
        ("os.environ['SETS']", "The environment variable SETS is missing"),
        (
            "import torch\nassert torch.__version__.split('.')[0] == '1'",
            "The release of `torch` that the script asserts is missing (train.py:8).",
        ),
        ("import torch\nassert torch.__version__\nassert 1 / 1 == 2", "first step: AssertionError"),
        ("os.path.exists(args.out); 1 / 0", "The original failed before its first step: ZeroDivisionError"),
    ],
)
def test_what_is_missing_is_named(project, code, says):
    with_branch(project, {"train.py": PARSER + code}, {"notes.txt": ""})
    _, report = report_of("verify", project, "--run", "train.py")
    training = report["verification"]["evidence"][0]
    assert (says in training["summary"], report["verdict"]) == (True, "not verified"), reasons(report)
    assert ("is missing" in training["summary"]) == ("1 / " not in code and "input" not in code)
    assert training["next_command"].endswith("--run train.py")


@pytest.mark.parametrize("is_checked_out", [False, True])
def test_a_submodule_that_is_not_checked_out_is_named(project, is_checked_out):
    commit(project, {"train.py": "import zoo\nzoo.Inception()\n"})
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},zoo")
    (project / "zoo").mkdir()
    with_branch(project, {}, {"notes.txt": ""})
    if is_checked_out:
        write(project, {"zoo/__init__.py": ""})
    _, report = report_of("verify", project, "--run", "train.py")
    summary = report["verification"]["evidence"][0]["summary"]
    assert "has no attribute 'Inception'" in summary
    assert ("The submodule `zoo` is missing (train.py:2)." in summary) != is_checked_out
