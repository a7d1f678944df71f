"""Whole tasks in a browser, on a farm with teams, PostgreSQL and S3."""

import json
import os
import re
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import TOKEN, region
from tests.support.farm import TINY_CONFIG, Farm
from tests.support.inputs import encoded, noise, zipped
from vlmfarm_storage.records.tokens import create_token, revoke_token

PICTURES = zipped({"é/a.png": encoded(noise(0))})
ACCURACY = {
    "metric": "exact_match",
    "samples": 8,
    "float_model": 0.9,
    "bundle": 0.875,
    "drop": 0.025,
    "drop_error": 0.1,
}
SPEED = {"runtime": "GenAI", "prompt_tokens": 99, "first_token_seconds": 0.25, "tokens_per_second": 31.5, "memory": 1}


@pytest.fixture(scope="module")
def farm(tmp_path_factory, cluster):
    with Farm(tmp_path_factory.mktemp("farm"), cluster, admin_token=TOKEN) as farm:
        yield farm


class Member:
    """Of a team of its own, so a test sees no other test's jobs."""

    def __init__(self, farm, page, scope="submit", team=None):
        self.farm, self.page, self.name = farm, page, uuid.uuid4().hex[:8]
        self.team = team or self.name
        self.token = create_token(farm.database, self.name, scope, self.team)

    def submit(self, model, **fields):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.farm.http.post("/jobs", json={"model": str(model), **fields}, headers=headers).json()["id"]

    def jobs(self):
        return self.farm.get("/jobs", team=self.team)["items"]

    def open(self, address):
        self.page.goto(f"/#/{address}")
        self.sign_in()

    def sign_in(self):
        self.page.get_by_label("Token").fill(self.token)
        self.page.keyboard.press("Enter")


@pytest.fixture
def user(farm, visitor):
    return Member(farm, visitor)


def scored(kl, digest="samples", revision="r1", **quality):
    quality |= {"kl": kl, "kl_error": 0.01, "top1": 0.9, "samples": 8, "tokens": 80, "digest": digest}
    source = {"model": "m", "revision": revision, "family": "quick", "weights_size": 9000}
    runtimes = [SPEED | {"first_token_seconds": 0.01}, SPEED | {"pictures": 1}]
    return {"quality": {"verdict": "good", "dataset": "builtin"} | quality, "source": source, "runtimes": runtimes}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fault_of(page, label):
    return page.locator(".field", has=page.get_by_label(label, exact=True)).get_by_role("alert")


def test_read_a_held_result_take_it_and_release_it(user, visitor, farm, tmp_path):
    page = visitor
    example = {"question": "What?", "pictures": 1, "float_answer": "A cat.", "answer": "A hat."}
    manifest = scored(0.95, verdict="poor", runaways=2, accuracy=ACCURACY) | {"examples": [example]}
    job_id = user.submit(farm.model(manifest=manifest, report="<h1>é</h1>"), hold=True)
    user.open(f"job?id={job_id}")

    words = [
        "Expect wrong answers",
        "87.5%",
        "90.0%",
        "with a picture0.25 s",
        "8 built-in samples",
        "2 of",
        "A hat.",
        "int4",
    ]
    expect(region(page, "Result")).to_contain_text(re.compile(".*".join(words)))

    page.context.grant_permissions(["clipboard-read"])
    button(page, "Copy").click()
    line = page.evaluate("navigator.clipboard.readText()")
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "VLMFARM_TOKEN": user.token}
    subprocess.run(line, shell=True, cwd=tmp_path, env=os.environ | environment, check=True)
    for name in ("the bundle", "the report"):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download {name}").click()
        download.value.save_as(tmp_path / name)
    pulled = {path.relative_to(tmp_path / "bundle").as_posix(): path for path in (tmp_path / "bundle").rglob("*.*")}
    with tarfile.open(tmp_path / "the bundle") as archive:
        packed = {entry.name.removeprefix(f"{job_id}/"): archive.extractfile(entry).read() for entry in archive}
    assert packed == {name: path.read_bytes() for name, path in pulled.items()}
    assert (tmp_path / "the report").read_bytes() == packed["report.html"]
    assert page.request.get(f"/jobs/{job_id}").status == 401  # The downloads' cookie opens nothing else.

    button(page, "Release").click()
    expect(button(page, "Release")).to_be_hidden()
    expect(region(page, "History")).to_contain_text(f"Released by {user.name}")
    assert not farm.job(job_id)["held"]


def test_compare_ranks_like_with_like_and_follows_the_farm(user, visitor, farm):
    page, model = visitor, farm.model()

    def run(name, size, kl, report="", suffix="", **sameness):
        script = {"size": size, "report": report, "manifest": scored(kl, **sameness)}
        (model.folder / "script.json").write_text(json.dumps(script))
        farm.wait(user.submit(f"{model}{suffix}", name=name, quantization={"num_samples": len(user.jobs()) + 1}))

    run("elsewhere", 100, 0.001, digest="other samples")
    run("older", 100, 0.001, revision="r0")
    run("small", 1000, 0.2)
    run("short report", 9000, 0.3, suffix="/")
    farm.wait(user.submit(model, name="shared", quantization={"num_samples": 3}))
    user.open("compare")
    expect(region(page, "Group 1").get_by_role("row")).to_have_count(3)
    run("close", 9000, 0.01, report="x" * 3000)

    points = {name: page.locator(f"svg a[aria-label^='{name}'] circle") for name in ("small", "short report", "close")}
    expect(points["close"]).to_be_visible()
    small, beaten, close = (point.bounding_box() for point in points.values())
    assert small["x"] < beaten["x"] < close["x"]
    assert beaten["y"] < small["y"] < close["y"]
    assert [point.get_attribute("class") for point in points.values()] == ["best", None, "best"]
    expect(page.get_by_text("unbeaten")).to_have_count(2)
    expect(page.get_by_role("row", name="close")).to_contain_text(re.compile(r"± 0\.01.*31\.5 tokens/s"))
    expect(region(page, "Group 3")).to_contain_text("elsewhere")
    expect(page.get_by_label("Model").get_by_role("option")).to_have_text([str(model)])

    page.goto(f"/#/job?id={user.jobs()[1]['id']}")
    expect(region(page, "Stages")).to_contain_text("shares the bundle")
    page.get_by_role("link", name="an earlier job").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("small")


def test_mistakes_are_refused_beside_their_fields_before_any_upload(user, visitor, farm, tmp_path):
    page, model, uploads = visitor, farm.model(), []
    page.on("request", lambda request: "/datasets" in request.url and uploads.append(request.url))
    archive, chooser = tmp_path / "set.zip", page.get_by_label("Or upload your own")
    archive.write_bytes(PICTURES)
    user.open("new")
    chooser.set_input_files(archive)

    def refused(label, cause):
        button(page, "Queue the job").click()
        expect(page.get_by_label(label, exact=True)).to_be_focused()
        expect(fault_of(page, label)).to_contain_text(cause)

    page.get_by_label("Model", exact=True).fill(f"{model}-typo")
    refused("Model", "not found")
    page.get_by_label("Model", exact=True).fill(str(farm.model(config=TINY_CONFIG | {"model_type": "bert"})))
    refused("Model", "not supported")
    page.get_by_label("Model", exact=True).fill(str(model))
    page.get_by_label("Group size").fill("100")
    refused("Group size", "Sizes that fit: 64, 32, 16")
    page.get_by_label("Group size").fill("0")
    refused("Group size", "“Group size” must be positive")
    page.get_by_label("Group size").fill("")
    archive.write_bytes(zipped({"notes.txt": b"No pictures."}))
    refused("Or upload your own", "has changed since you chose it")
    chooser.set_input_files(archive)
    refused("Or upload your own", "has no pictures")

    assert (uploads, user.jobs()) == ([], [])


def test_the_form_survives_back_a_new_sign_in_and_leaving_during_the_upload(user, visitor, farm):
    page, model, waiting = visitor, farm.model(), []
    user.open("new")
    page.get_by_label("Model", exact=True).fill(str(model))
    page.get_by_label("Most accuracy lost").fill("0.7")
    page.get_by_label("Hold").check()
    page.get_by_label("Or upload a labelled set").set_input_files({"name": "a.zip", "mimeType": "", "buffer": PICTURES})
    page.get_by_role("link", name="Compare").click()
    expect(region(page, "Results")).to_be_visible()
    page.go_back()
    expect(region(page, "Estimate")).to_contain_text("Memory")
    revoke_token(farm.database, user.name)
    button(page, "Queue the job").click()
    Member(farm, page, team=user.team).sign_in()

    page.route("**/datasets?*", lambda route: waiting.append(route))
    with page.expect_request("**/datasets?*"):
        button(page, "Queue the job").click()
    page.get_by_role("link", name="Queue", exact=True).click()
    expect(region(page, "Jobs")).to_be_visible()
    expect(page.get_by_text("keep this tab open")).to_be_visible()
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    waiting[0].continue_()

    expect(page.get_by_text("Your job is queued")).to_be_visible()
    [job] = user.jobs()
    assert job["spec"]["quality"].pop("dataset").startswith("ds_")
    assert job["spec"] == {
        "model": str(model),
        "hold": True,
        "quantization": {},
        "quality": {"max_accuracy_drop": 0.007},
    }


def test_edit_a_failed_job_and_send_it_again(user, visitor, farm):
    page, model = visitor, farm.model(faults=["invalid_model"] * 2)
    spec = {"name": "first", "metadata": {"a": 1}, "quantization": {"sym": True, "method": "fast"}, "quality": {}}
    job_id = farm.wait(user.submit(model, **spec), "failed")["id"]
    user.open(f"job?id={job_id}")

    button(page, "Retry").dblclick()
    expect(region(page, "History").get_by_text("failed", exact=True)).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_role("link", name="Edit and send again").click()
    page.get_by_label("Name").fill("second")
    page.reload()
    button(page, "Queue the job").click()

    expect(page.get_by_role("status")).to_have_text("succeeded")
    assert user.jobs()[0]["spec"] == spec | {"model": str(model), "name": "second"}


def test_find_a_job_see_why_it_waits_and_cancel_it_during_an_outage(user, visitor, farm):
    page, model = visitor, farm.model(hold=True)
    ids = [user.submit(model, name=f"Receipts {number}") for number in range(56)]
    model.wait_for_run()
    user.open("")
    jobs = region(page, "Jobs")
    expect(region(page, "Workers").get_by_role("link")).to_have_attribute("href", f"#/job?id={ids[0]}")
    for link, first in (("Older", 30), ("Older", 5), ("Newer", 30)):
        jobs.get_by_role("link", name=link).click()
        expect(jobs.get_by_role("link").first).to_have_text(f"Receipts {first}")
    jobs.get_by_role("link", name="Receipts 7").click()
    expect(region(page, "Stages")).to_contain_text("6 jobs of its team are ahead of it.")
    page.go_back()
    expect(jobs.get_by_role("link", name="Receipts 7")).to_be_in_viewport()

    page.get_by_label("Search jobs").fill("ceipts 55")
    page.keyboard.press("Enter")
    expect(jobs.get_by_role("row")).to_have_count(2)
    jobs.get_by_role("link").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.route("**/cancel", lambda route: route.abort())
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Trying again")
    page.unroute("**/cancel")
    expect(page.get_by_role("status")).to_have_text("cancelled")
    for job_id in reversed(ids):
        farm.http.post(f"/jobs/{job_id}/cancel")


def test_a_reader_is_offered_no_action_and_a_lost_report_leaves_the_page(user, visitor, farm):
    page, job = visitor, farm.wait(user.submit(farm.model(report="<p>Report</p>"), hold=True))
    bucket, prefix = job["result"]["uri"].removeprefix("s3://").split("/", 1)
    farm.cluster.seaweedfs.client.delete_object(Bucket=bucket, Key=f"{prefix}report.html")

    Member(farm, page, "read", user.team).open(f"job?id={job['id']}")

    expect(region(page, "Quality report")).to_contain_text("removed from the store")
    expect(region(page, "Result")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("button")).to_have_text(["Copy"])
    expect(page.get_by_role("link", name=re.compile("New job|Edit"))).to_have_count(0)
