import shutil
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import samebits
from samebits.cli import main
from samebits.tools.diff.page import page_of
from samebits.tools.diff.result import DiffResult
from tests.recordings import Training, recorded
from tests.tools.diff.rewrites import trained

MARKUP = "</td><img src=x onerror=alert(1)>{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser):
    def show(path, width=1100):
        page, requests = browser.new_page(viewport={"width": width, "height": 900}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not page.locator("img, script").count()
        return page

    return show


def written(tmp_path, a, b):
    CliRunner().invoke(main, ["diff", "--html", str(tmp_path / "page.html"), str(a), str(b)], catch_exceptions=False)
    return tmp_path / "page.html"


@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_shows_where_runs_part_and_keeps_names_as_text(tmp_path, show, monkeypatch, width):
    for second in (False, True):
        monkeypatch.setenv("NCCL_PROTO", MARKUP if second else "LL")
        with samebits.record(tmp_path / str(second)):
            training = Training()
            training.model.add_module(MARKUP, torch.nn.Tanh())
            for number in range(6):
                by = torch.tensor(float(second and 2 <number> 2 and number == 3))  # fmt: skip
                training.step(number, lambda x, _, by=by: x + by)
    page = show(written(tmp_path, tmp_path / "False", tmp_path / "True"), width)
    assert page.inner_text("h1").startswith("DIFFERENT from step 3")
    assert page.inner_text(".code .named td").endswith("2 <number> 2 and number == 3))")
    assert page.locator("#changed td").all_inner_texts() == ["LL", MARKUP]
    assert page.get_attribute("#spread .first", "title").startswith("step 3")
    row = page.locator("#spread tr", has_text=f"{MARKUP} forward")
    assert [cell.get_attribute("class") for cell in row.locator("td").all()] == ["equal"] * 3 + ["differs"] * 3


@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_plots_errors_and_losses(tmp_path, show, width):
    late = {"scale": lambda x, step: x * 3**-0.5, "act": lambda x, step: F.gelu(x) * (1.1 if step > 1 else 1)}
    a, b = trained(tmp_path / "a"), trained(tmp_path / "b", **late)
    page = show(written(tmp_path, a, b), width)
    assert page.inner_text("#size.real").startswith("A real change in step 2")
    assert page.locator("#losses circle").count() == 8 and page.locator("#errors polyline").count() == 3
    frame, dots = page.locator("#errors > svg").bounding_box(), page.locator("#errors .line2 circle").all()
    heights = [dot.bounding_box()["y"] for dot in dots]
    assert frame["y"] < heights[2] < heights[1] - frame["height"] / 3 < frame["y"] + frame["height"]
    bars = [bar.bounding_box()["width"] for bar in page.locator("#modules i").all()]
    assert page.inner_text("#modules .named th") == "act forward" and bars[3] > 2 * bars[0]


def test_identical_and_inconclusive_pages(tmp_path, show):
    page = show(written(tmp_path, recorded(tmp_path / "a"), recorded(tmp_path / "b")))
    assert page.inner_text("h1").startswith("IDENTICAL") and not page.locator("#spread .differs").count()
    page.click("summary")
    assert page.locator("details tr", has_text="pytorch_version").is_visible()
    crashed = DiffResult(verdict="inconclusive", summary=MARKUP)
    (tmp_path / "crash.html").write_text(page_of(crashed, None), encoding="utf-8")
    assert show(tmp_path / "crash.html").inner_text("h1").endswith(MARKUP)


def test_names_cannot_steer_a_terminal():
    assert "\x1b" not in str(DiffResult(verdict="inconclusive", summary="\x1b[2J", notes=("\x1b]0;x\x07",)))


@pytest.mark.parametrize("width", [1100, 380])
def test_the_audit_page_plots_each_row(tmp_path, show, width):
    model = torch.nn.Sequential(OrderedDict({"usual": torch.nn.Linear(32, 32), MARKUP: torch.nn.Linear(32, 32, False)}))
    model[0].bias.data += 1000
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        model(torch.randn(32, 32) * (0 <width> 0))  # fmt: skip
    (tmp_path / "audit.html").write_text(audit.to_html(), encoding="utf-8")
    page = show(tmp_path / "audit.html", width)
    assert page.inner_text("h1").startswith("EMULATED") and MARKUP in page.inner_text("#advice")
    assert page.locator("#rows code").first.inner_text().endswith("(0 <width> 0))")
    pinned, usual = (page.locator(kind).bounding_box() for kind in ("circle.pin", "circle.tf32:not(.pin)"))
    frame = page.locator("svg").bounding_box()
    assert frame["y"] < pinned["y"] < usual["y"] < frame["y"] + frame["height"]
    (tmp_path / "empty.html").write_text(samebits.PrecisionAudit().to_html(), encoding="utf-8")
    assert show(tmp_path / "empty.html").inner_text("h1").startswith("No float32")
