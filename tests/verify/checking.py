from migrate_ddp.verify.training import coverage
from tests.app.helpers import reasons, report_of


def verified(migration, project, *options):
    return report_of("verify", migration.commit_to(project), "--run", "train.py", *options)


def assert_no_alarm(status, report):
    training = report["verification"]["training"]
    assert (status, training["differences"]) == (0, [])
    # A run that --steps ends early leaves converted lines out, which is a gap of its own.
    others = [it for it in report["verification"]["evidence"] if it["name"] != coverage.NAME]
    assert {it["verdict"] for it in others} == {"passed"}, reasons(report)
    assert {it["reason"] for it in training["lines_not_run"]} <= {coverage.NOT_REACHED}
    assert [step["loss_after"] for step in training["steps"]].count(None) == 0 < len(training["steps"])


def assert_caught(migration, status, report):
    assert (status, report["verdict"]) == (1, "failed"), reasons(report)
    first = report["verification"]["training"]["differences"][0]
    assert (first["kind"], first["step"]) == (migration.kind, migration.step), first
    assert migration.says in f"{first['detail']} {first['cause']}"
