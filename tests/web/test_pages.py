"""The web page, in a browser, on a farm that needs tokens."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import TOKEN, region
from tests.support.farm import Farm
from tests.support.inputs import encoded, noise, zipped

MARKUP = "<img src=x onerror=alert(1)><b id=planted>"


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm"), admin_token=TOKEN) as farm:
        yield farm


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("The keyboard does not reach it.")


def test_by_keyboard_sign_in_submit_watch_and_read_the_report(visitor, farm):
    page, keyboard = visitor, visitor.keyboard
    model = farm.model(hold=True, say="A line of the log.", report="<h1>All about it</h1>")
    page.goto("/")
    expect(page.get_by_label("Token")).to_be_focused()
    keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    keyboard.type(f"{TOKEN} \n")
    expect(region(page, "Workers").get_by_role("row")).to_have_count(2)

    tab_to(page, page.get_by_role("main").get_by_role("link", name="New job"))
    keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_be_focused()
    keyboard.insert_text(str(model))
    tab_to(page, page.get_by_label("Group size"))
    expect(region(page, "Estimate")).to_contain_text("A live worker has the room")
    keyboard.type("64\n")

    expect(page.locator("[aria-current=step]")).to_contain_text("compress")
    expect(region(page, "Stages")).to_contain_text("Layer 1 of 2")
    expect(region(page, "Log")).to_contain_text("A line of the log.")
    model.release()
    expect(page.get_by_role("status")).to_have_text("succeeded")
    expect(region(page, "Result")).to_contain_text("0.04")
    expect(page.frame_locator("iframe").get_by_role("heading")).to_have_text("All about it")
    [job] = farm.get("/jobs", model=str(model))["items"]
    assert job["spec"] == {"model": str(model), "quantization": {"group_size": 64}, "quality": {}}

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_cancel_and_retry(page, farm):
    model = farm.model(hold=True)
    job_id = farm.submit(model)
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"/#/job?id={job_id}")

    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("cancelled")
    assert farm.job(job_id)["status"] == "cancelled"
    model.release()
    expect(page.get_by_role("button", name="Retry")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("succeeded")


def test_a_refusal_keeps_the_form_and_an_upload_reaches_the_job(page, farm):
    model = farm.model()
    page.goto("/#/new")
    page.get_by_label("Model", exact=True).fill("/elsewhere")
    archive = {"name": "set.zip", "mimeType": "application/zip", "buffer": zipped({"a.png": encoded(noise(0))})}
    page.get_by_label("Or upload your own").set_input_files(archive)
    page.get_by_role("button", name="Queue the job").click()
    expect(page.get_by_role("alert")).to_contain_text("VLMFARM_SOURCE_ROOTS")

    page.get_by_label("Model", exact=True).fill(str(model))
    page.get_by_role("button", name="Queue the job").dblclick()

    expect(page).to_have_url(re.compile("#/job"))
    [job] = farm.get("/jobs", model=str(model))["items"]
    assert f"datasets/{job['spec']['quantization']['dataset']}" in farm.stored_files()


def test_the_queue_follows_the_farm_through_an_outage_and_keeps_the_focus(page, farm):
    farm.wait(farm.submit(name="earlier"))
    page.goto("/")
    earlier = page.get_by_role("link", name="earlier")
    earlier.focus()

    page.route("**/queue", lambda route: None)  # It hangs.
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    farm.submit(name="later")
    page.unroute("**/queue")

    expect(region(page, "Jobs").get_by_role("link").first).to_have_text("later")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(earlier).to_be_focused()


def test_users_text_stays_text_and_fits_a_phone(page, farm):
    text = MARKUP + "w" * 120
    report = "<p>Report</p><script>parent.document.body.id = 'planted'</script>"
    model = farm.model(say=text, report=report, faults=["invalid_model"])
    failed = farm.wait(farm.submit(model, name=text, metadata={text[:50]: text}), "failed")["id"]
    succeeded = farm.wait(farm.submit(model, name=text))["id"]
    page.set_viewport_size({"width": 360, "height": 700})

    for address in (
        "?status=failed",
        "compare",
        f"job?id={failed}",
        f"job?id={MARKUP}",
        "new",
        f"job?id={succeeded}",
    ):
        page.goto(f"/#/{address}")
        page.reload()
        expect(page.get_by_role("main")).to_contain_text("Estimate" if address == "new" else MARKUP)
        assert page.locator("#planted, main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
    expect(page.frame_locator("iframe").get_by_text("Report")).to_be_visible()
    assert page.locator("#planted").count() == 0


def test_the_api_docs_need_no_other_host(visitor):
    visitor.goto("/docs")

    expect(visitor.get_by_text("/jobs/{job_id}/cancel")).to_be_visible()
    expect(visitor.get_by_role("button", name="Authorize").first).to_be_visible()
