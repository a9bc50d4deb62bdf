import pytest

from migrate_ddp.verify.training import texts
from migrate_ddp.verify.training.command import Command


@pytest.mark.parametrize(
    ("line", "figures"),
    [
        (
            "Epoch: [3][10/50]\tTime 0.31 (0.42)\tLoss 1.5e-02 (0.0200)\tPrec@1 50.0",
            ["1.5e-02", "0.0200", "50.0"],
        ),
        ("2024-05-01 12:00:01 val_acc=0.75, 12.3s, 80 it/s", ["0.75"]),
        ("loss time: 0.3 | eval 4.1 sec | top1 71", ["71"]),
        ("\x1b[32mtest error\x1b[0m -0.5", ["-0.5"]),
        ("\rloss 0.4\rloss 0.3", []),
    ],
)
def test_only_metrics_are_taken_from_a_line(line, figures):
    assert [it.text for found in texts.metrics(line).values() for it in found] == figures


def test_lines_are_paired_whatever_the_units_of_their_timings():
    assert list(texts.metrics("Step: 5s486ms Loss: 1.6\nStep: 80ms Loss: 2.2")) == ["Loss"]


def test_a_table_is_read_by_its_header():
    found = texts.metrics(texts.labelled("log.csv", "epoch,seconds,val_loss\r\n1,3.5,0.25\r\n"))
    assert [(it.text, it.is_held_out) for line in found.values() for it in line] == [("0.25", True)]


def test_warnings_are_not_the_programs_output():
    output = "x.py:3: UserWarning: careful\n  warn('careful')\n[W101 socket.cpp] slow\nstep 1\nstep 2\n"
    assert texts.patterns(output) == {"step #": 2}


@pytest.mark.parametrize(
    ("text", "script", "started"),
    [
        ("train.py --name 'a b'", "train.py", "RUN train.py --name 'a b'"),
        ("A=1 B='x y' python3 -u ./train.py < yes", "train.py", "A=1 B='x y' RUN ./train.py < yes"),
        ("cd 'my code' && fit.py", "my code/fit.py", "cd 'my code' && RUN fit.py"),
        ("-m pkg.train --fast", "src/pkg/train.py", "RUN -m pkg.train --fast"),
    ],
)
def test_the_forms_of_a_command(text, script, started):
    command = Command.parse(text, dict.fromkeys(["train.py", "my code/fit.py", "src/pkg/train.py"], b""))
    assert (command.script, command.started_by("RUN")) == (script, started)
