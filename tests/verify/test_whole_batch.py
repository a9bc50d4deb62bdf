"""One run with a wrapper for each thing that the comparison with the whole batch must report, or must not."""

import re
from pathlib import Path

from tests.app.helpers import report_of, with_branch

BEFORE = (Path(__file__).parent / "programs" / "wrapped_calls.py").read_text()


def test_only_the_models_that_stay_wrong_are_reported(project):
    after = BEFORE.replace("        return x.softmax(0)", "        return x.softmax(1)")
    with_branch(project, {"calls.py": BEFORE}, {"calls.py": "import cases\n", "cases.py": after})
    _, report = report_of("verify", project, "--test", "python calls.py")
    evidence = {it["name"]: it for it in report["verification"]["evidence"]}
    assert (report["verdict"], evidence["tests"]["verdict"]) == ("partly verified", "passed")
    gaps = {re.search(r"of (\w+)", gap)[1]: gap for gap in evidence["whole batch"]["gaps"]}
    assert set(gaps) == {"WrongPairs", "WrongNames", "WrongInTraining", "WrongRowsTwice"}
    assert re.fullmatch(r"calls.py:\d+: .* has the shape \[6, 3\], and not \[6, 6\]\.", gaps["WrongPairs"])
    assert "output 1 differs" in gaps["WrongNames"]
    assert "in the original" in evidence["whole batch"]["summary"]
