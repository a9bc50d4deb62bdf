from tests.app.helpers import reasons, report_of


def verified(migration, project, *options):
    return report_of("verify", migration.commit_to(project), "--run", "train.py", *options)


def assert_no_alarm(status, report):
    training = report["verification"]["training"]
    assert (status, training["differences"]) == (0, [])
    assert report["verdict"] == "passed", reasons(report)
    assert [step["loss_after"] for step in training["steps"]].count(None) == 0 < len(training["steps"])


def assert_caught(migration, status, report):
    assert (status, report["verdict"]) == (1, "failed"), reasons(report)
    first = report["verification"]["training"]["differences"][0]
    assert (first["kind"], first["step"]) == (migration.kind, migration.step), first
    assert migration.says in f"{first['detail']} {first['cause']}"
