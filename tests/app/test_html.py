"""The HTML reports, in headless Chromium."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from migrate_ddp import progress
from migrate_ddp.git.repository import Repository
from migrate_ddp.migration import pipeline
from migrate_ddp.project import interpreter, settings
from migrate_ddp.report import charts, diffs, html
from migrate_ddp.results import ComparedTest, Difference, Evidence, Training, TrainingStep, Verification
from tests.app.helpers import BROKEN, FIXED, cli, commit, report_of, with_branch
from tests.app.lab import TRAINING, UNSAFE

HOSTILE = "</script></style></pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
HOSTILE_PATH = "<img src=x>\"' {{ 7 }}</script>.py"
HOSTILE_SOURCE = BROKEN.replace(
    "    return loss.data[0]", f'    # {HOSTILE}\n    return loss.data[0], "{HOSTILE}"'
)


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a page loads anything, or has an error."""
    page, faults = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    yield page
    page.close()
    assert not faults


def migrated(project, files):
    repository = Repository(commit(project, files))
    job = pipeline.Job(repository, settings.load(project, {}), interpreter.choose(None), progress.when_slow)
    return pipeline.migrate(job, verify=False)


def show(page, report):
    Path("report.html").write_text(html.render(report), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())


def visible(page):
    return page.locator("[data-item]:visible").evaluate_all("items => items.map(item => item.dataset.name)")


def test_source_paths_and_test_output_stay_text(page, project):
    report = migrated(
        project, {HOSTILE_PATH: HOSTILE_SOURCE, "net.py": UNSAFE.replace("2)]", f"2)]  # {HOSTILE}")}
    )
    verification = Verification(
        evidence=(Evidence(HOSTILE, "failed", f"`{HOSTILE}`", (HOSTILE,), (HOSTILE_PATH,)),),
        test_command=HOSTILE,
        tests=(ComparedTest(HOSTILE, "broken", "passed", "failed", HOSTILE, HOSTILE),),
        training=Training(
            HOSTILE, HOSTILE, HOSTILE, (), (Difference("output", 0, *[HOSTILE] * 3),), (HOSTILE,)
        ),
    )
    show(page, replace(report, verification=verification, notes=(HOSTILE,), branch=HOSTILE))
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert page.locator("#changes .changed .new").text_content() == f'    return loss.item(), "{HOSTILE}"'
    assert page.locator("#changes summary .place").text_content() == HOSTILE_PATH
    assert page.locator("#tests pre").last.text_content() == f"After: {HOSTILE}"
    assert page.locator("#verdict dd code").text_content() == HOSTILE
    assert page.locator("footer").is_visible()


def test_order_filters_and_keys(page, project):
    show(page, migrated(project, {"loss.py": BROKEN, "net.py": UNSAFE, **TRAINING}))
    sections = page.locator("section").evaluate_all("sections => sections.map(section => section.id)")
    assert sections == ["verdict", "left", "changes", "withheld", "strategy", "next"]
    assert "ModuleList" in page.locator("#withheld .changed .new").first.text_content()
    everything = visible(page)
    page.get_by_label("Safety").select_option("unsafe")
    assert visible(page) == ["net.py", "net.py"]
    assert not page.locator("#changes").is_visible()
    page.keyboard.press("Escape")
    page.get_by_label("Rule").select_option("data-parallel")
    assert visible(page) == ["checkpoints.py", "train.py", "ddp_support.py"]
    page.keyboard.press("Escape")
    assert visible(page) == everything
    page.keyboard.type("/POINTS\n")
    assert visible(page) == ["checkpoints.py"]
    assert "checkpoints.py" in page.locator("summary:focus").text_content()
    page.keyboard.press("Escape")
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.type("jjjk\n")
    assert page.locator("details:not([open]):has(summary:focus)").get_attribute("data-name") == "loss.py"


def test_a_diff_is_side_by_side_unless_the_window_is_narrow(page, project):
    show(page, migrated(project, {"a/" * 60 + "loss.py": BROKEN.replace("[0]", f"[0]  # {'x' * 300}")}))
    for width, beside in ((1200, True), (380, False)):
        page.set_viewport_size({"width": width, "height": 800})
        old, new = (page.locator(f".changed .{side}").bounding_box() for side in ("old", "new"))
        assert (old["y"] == new["y"], old["x"] < new["x"]) == (beside, beside)
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator(".changed .new .k").text_content() == "return"
    assert "".join(page.locator(".changed .new mark").all_text_contents()) == "item()"


def test_the_curves_lie_over_each_other_until_they_part(page, project):
    steps = [TrainingStep(1, 2.0, 2.0, 0.0, 0.0, 1e-4), TrainingStep(2, 1.0, 1.0, 1e-7, 0.0, 1e-4)]
    steps += [TrainingStep(3, 0.5, 1.5, 0.3, 0.1, 1e-4), TrainingStep(4, 0.4, None, None, None, None)]
    report = migrated(project, {"loss.py": BROKEN})
    show(
        page,
        replace(
            report, verification=replace(report.verification, training=Training("", "", "", tuple(steps)))
        ),
    )
    heights = "lines => lines.map(line => [...line.points].slice(1).map(point => point.y))"
    before, after, tolerance, measured = page.locator("polyline").evaluate_all(heights)
    assert (before[:2] == after[:2], before[2] > after[2], len(before), len(after)) == (True, True, 4, 3)
    assert measured[0] > measured[1] > tolerance[1] > measured[2]


@pytest.mark.parametrize(("ran", "shown"), [("train.py", "tests passed"), ("ddp_support.py", "no check ran")])
def test_evidence_for_a_change_is_a_check_that_ran_its_own_files(page, project, ran, shown):
    verification = Verification((Evidence("tests", "passed", "", files=(ran,)),))
    show(page, replace(migrated(project, TRAINING), verification=verification))
    assert shown in page.locator(".checks").inner_text()


def test_a_branch_made_by_hand_is_shown_too(page, project):
    with_branch(project, {"loss.py": BROKEN}, {"loss.py": FIXED, "weights.bin": b"\0\1"})
    page.goto(Path(report_of("verify", project)[1]["folder"], "report.html").as_uri())
    assert visible(page) == ["loss.py", "weights.bin"]


def test_the_summary_leads_to_each_report(page, tmp_path):
    odd = '<img src=x> & "#?%'
    commit(tmp_path / "lab" / odd, {"loss.py": BROKEN})
    commit(tmp_path / "lab/other", {"net.py": UNSAFE})
    cli("batch", "lab", HOSTILE, "--no-verify")
    page.goto((tmp_path / "migrate-ddp-batch").rename(tmp_path / "moved").joinpath("summary.html").as_uri())
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert page.locator("h2").all_text_contents()[:3] == [
        "Failed",
        "Needs a hand",
        "Fixed but not converted",
    ]
    page.get_by_label("Rule").select_option("scalar-index")
    assert visible(page) == [odd]
    page.get_by_role("link", name=odd).press("Enter")
    page.wait_for_url("**/reports/*")
    assert page.locator("h1").text_content() == odd


@pytest.mark.parametrize("losses", [[0.0], [3.0, 3.0], [-1e-12, 1e-12], [1e30, 1.0]])
def test_every_point_lies_within_its_chart(losses):
    steps = [TrainingStep(number, loss, loss, abs(loss), 0.0, None) for number, loss in enumerate(losses, 1)]
    for chart in (charts.losses(steps), charts.gradient_differences(steps)):
        left, right, top, bottom = chart.box
        assert [left <= it.x <= right and top <= it.y <= bottom for it in chart.series[1]] == [True] * len(
            steps
        )


def test_a_hunk_that_starts_in_a_string_or_another_encoding_is_shown_right():
    old = '# coding: latin-1\r\n"""\r\n' + "if café\r\n" * 9 + '"""\r\nif a: pass\r\n'
    sides = (diffs.lines_of("a.py", text.encode("latin-1")) for text in (old, old.replace("if a", "if b")))
    [rows] = diffs.hunks("a.py", *sides)
    assert rows[0].new.html == '<span class="s">if café</span>'
    assert rows[-1].new.html.startswith('<span class="k">if</span> <mark>b</mark>')
