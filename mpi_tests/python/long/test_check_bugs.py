"""`check --torch` leads each planted bug to its line, and tells rounding from mistakes."""

import pytest
from planted import BUGS, MISTAKES


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_led_to_its_line(check, name):
    check.find(name, 2)


def test_rounding_passes_within_a_tolerance_and_fails_without(check):
    report = check("--layouts=1,3", "--tolerance=1e-4", "--output=model.pt")
    gaps = [gap["gradients"] for gap in report["runs"][2]["steps"]["gaps"]]
    assert report["verdict"] == "within_tolerance" and len(gaps) == 6 and 0 < max(gaps) < 1e-5
    assert check("--layouts=1,3", status=1)["causes"][0]["kind"] == "sum_order"


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_fails_and_is_named(check, kind):
    report = check("--layouts=1,3", "--tolerance=1e-4", changes=MISTAKES[kind], status=1)
    assert [cause["kind"] for cause in report["causes"]] == [kind]


def test_a_browser_shows_the_line_in_its_context_as_text(check):
    from playwright.sync_api import sync_playwright

    markup = "<img src=x onerror=alert(1)> & </mark>"
    line = f"hidden = hidden + time.time() % 1 / len({markup!r})  # here"
    changes = {"        return self.head": f"        {line}\n        return self.head"}
    check("--html=out.html", changes=changes, status=1)
    [number] = check.marked("here")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        for width in (1200, 400):
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.goto((check.folder / "out.html").as_uri())
            mark, lines = page.locator(".source mark"), page.locator(".source > *")
            assert mark.is_visible() and mark.text_content() == check.lines[number - 1]
            assert lines.all_text_contents() == check.lines[number - 5 : number + 4]
            shade = "element => getComputedStyle(element).backgroundColor"
            assert mark.evaluate(shade) != lines.first.evaluate(shade)
            assert page.locator("img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= width


SWEEP = """\
import os, torch

for width in range(2, 8):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError:
        pass
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_several_models_a_step_that_raises_and_cleared_gradients_are_all_recorded(check):
    assert check(source=SWEEP)["runs"][1]["steps"]["count"] == 6
    changes = {"torch.ones(2)": "torch.ones(2) * (os.getpid() if width == 7 else 1)"}
    assert check(source=SWEEP, changes=changes, status=1)["origin"]["step"] == 5


def test_a_run_that_only_ends_sooner_is_named_so(check):
    changes = {
        "range(2, 8)": "range(2, 8 - os.path.exists('ran'))",
        "    try:": "    open('ran', 'a')\n    try:",
    }
    assert check(source=SWEEP, changes=changes, status=1)["causes"][0]["kind"] == "stops_early"
