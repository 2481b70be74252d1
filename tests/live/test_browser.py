"""The viewer and the report in real Chromium."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import raw_logs
from viewer import workshop
from viewer.workshop import MARKUP

import simledger

pytestmark = pytest.mark.live
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture
def run():
    return simledger.record(shutil.copy(workshop.__file__, "workshop.py"), name="a")


@pytest.fixture
def viewer(run):
    command = [sys.executable, "-m", "simledger", "view", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@pytest.fixture
def page(viewer):
    """A tab that fails the test if a page errs, opens a dialog or asks another server."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        tab.faults, own = [], (viewer, "data:", Path.cwd().as_uri())
        tab.on("pageerror", tab.faults.append)
        tab.on("dialog", lambda dialog: tab.faults.append(dialog.message) or dialog.dismiss())
        tab.on("console", lambda line: line.type == "error" and tab.faults.append(line.text))
        tab.on("request", lambda sent: sent.url.startswith(own) or tab.faults.append(sent.url))
        yield tab
        browser.close()
    assert not tab.faults


def assert_images_load(page):
    images = page.locator("img").all()
    assert images and all(image.evaluate("image => image.naturalWidth") for image in images)


def test_open_a_run_and_move_the_slider(run, viewer, page):
    page.goto(viewer)
    page.get_by_role("link", name="a", exact=True).click()
    page.wait_for_load_state()
    assert_images_load(page)
    page.get_by_role("link", name="State").click()
    page.get_by_role("link", name="wealth").click()
    expect(page.locator("#state")).to_have_text("ada 20 bo 20 house -40")
    second = raw_logs.of_type(run.path, "money.transferred")[1]["seq"]
    page.get_by_role("slider").fill(str(second))
    expect(page.locator("#state")).to_have_text("ada 10 bo 10 house -20")
    page.get_by_role("slider").press("ArrowLeft")
    expect(page.locator("#state")).to_have_text("ada 10 house -10")
    expect(page).to_have_url(f"{viewer}runs/a/state?of=wealth&at={second - 1}")
    page.reload()
    expect(page.locator("#state")).to_have_text("ada 10 house -10")


def test_follow_an_adopted_edit_back_to_the_editors_prompt(viewer, page):
    page.goto(f"{viewer}runs/a/events")
    page.locator("#types").get_by_text("edit.adopted").click()
    expect(page.locator("#events .event")).to_have_count(2)
    page.locator("#events .event").last.click()
    expect(page.locator(".verdict")).to_contain_text("Edit edit-2 was adopted")
    page.locator("#causes").get_by_text("edit.proposed").click()
    page.locator("#causes").get_by_text("llm.called").click()
    expect(page.locator(".turn").first).to_contain_text("Improve the motto, Émile, in round 2.")
    expect(page.locator(".reply .text")).to_have_text(MARKUP)
    page.wait_for_load_state()
    assert_images_load(page)
    assert page.title() != "ran"


def test_run_a_query(viewer, page):
    page.goto(f"{viewer}sql")
    page.get_by_label("Query").fill("SELECT run, seq, reply FROM calls ORDER BY seq LIMIT 1")
    page.get_by_label("Query").press("Control+Enter")
    expect(page.locator("#answer td").last).to_have_text(MARKUP)
    page.locator("#answer a").click()
    expect(page.locator(".reply .text")).to_have_text(MARKUP)


def test_the_report_opens_offline_and_shows_markup_as_text(page):
    page.context.set_offline(True)
    page.goto(simledger.report("a").absolute().as_uri())
    expect(page.locator(".diff .added").first).to_have_text(f"+{MARKUP}")
    page.get_by_text("The call in full").first.click()
    expect(page.locator(".reply .text").first).to_be_visible()
    expect(page.locator(".reply .text").first).to_have_text(MARKUP)
    expect(page.locator("h1")).to_have_css("font-size", "22px")  # its own policy admits its style
    assert_images_load(page)
    assert page.title() != "ran"


def test_a_running_run_updates_by_itself(run, viewer, page):
    lines = run.path.read_bytes().splitlines(keepends=True)
    with run.writing():
        run.path.write_bytes(b"".join(lines[:9]))
        page.goto(f"{viewer}runs/a/events")
        expect(page.locator("h1")).to_contain_text("running")
        page.get_by_label("Actor").fill("half typed")
        with run.path.open("ab") as log:
            log.writelines(lines[9:])
    expect(page.locator("#events .event")).to_have_count(len(lines))
    expect(page.locator("h1")).to_contain_text("finished")
    expect(page.get_by_label("Actor")).to_have_value("half typed")


def test_another_page_cannot_make_it_run_a_query(viewer, page):
    other = Path("other.html").absolute()
    other.write_text(f'<a href="{viewer}sql?q=SELECT+6*7">go</a>')
    page.goto(other.as_uri())
    page.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("Another site sent you here")
    assert "403" in page.faults.pop()
    page.get_by_role("link", name="open this page").click()
    expect(page.locator("#answer td")).to_have_text("42")


def test_no_page_is_wider_than_a_phone(run, viewer, page):
    page.set_viewport_size({"width": 360, "height": 700})
    events = [f"runs/a/events/{run.seqs(tag)[0]}" for tag in ("llm.called", "edit.adopted")]
    paths = ["", "runs/a", "runs/a/events", "runs/a/state", "compare?a=a&b=a", "sql", *events]
    for url in (simledger.report("a").absolute().as_uri(), *(viewer + path for path in paths)):
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, url
