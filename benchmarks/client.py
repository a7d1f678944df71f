"""The command line and the web page, at a usual size and at ten times that: python -m benchmarks.client

The 5 GB bundle takes several minutes and 16 GB of disk, which is freed at the end.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from PIL import Image
from sqlalchemy import insert, select, text

from benchmarks.measure import measure
from tests.support.browser import chromium
from tests.support.farm import Farm, running_cluster
from vlmfarm_storage.tables import JobRow, LogRow, ResultRow

VLMFARM = [sys.executable, "-m", "vlmfarm"]
# boto3's own parallel download, with its defaults: ten threads, parts of 8 MB. It checks no checksum.
BOTO3 = """
import sys, pathlib, boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
bucket, prefix = sys.argv[1].removeprefix("s3://").split("/", 1)
s3 = boto3.client("s3")
with create_transfer_manager(s3, TransferConfig()) as manager:
    for item in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
        target = pathlib.Path(sys.argv[2], item["Key"].removeprefix(prefix))
        target.parent.mkdir(parents=True, exist_ok=True)
        manager.download(bucket, item["Key"], str(target))
"""


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median(action, runs=3):
    return statistics.median(seconds(action) for _ in range(runs))


def command(farm, *words):
    return partial(subprocess.run, words, env=farm.environment, check=True, stdout=subprocess.DEVNULL)


def time_upload(farm, pictures):
    folder, model = farm.folder / "pictures", farm.model()
    folder.mkdir()
    for number in range(pictures):
        Image.effect_noise((512, 512), 60).convert("RGB").save(folder / f"{number}.jpg", quality=92)
    took = seconds(command(farm, *VLMFARM, "submit", model.folder, "--dataset", folder))
    shutil.rmtree(folder)
    print(f"submit --dataset, {pictures} files of 200 kB: {took:.2f} s")


def time_pull(farm, megabytes):
    job = farm.wait(farm.submit(farm.model(size=megabytes * 10**6)), timeout=900)
    out = farm.folder / "bundle"
    tools = {
        "pull": [*VLMFARM, "pull", job["id"], out],
        "boto3": [sys.executable, "-c", BOTO3, job["result"]["uri"], out],
    }
    memory = measure(tools["pull"], farm.folder / "pull.log", farm.environment).anonymous  # warms the caches too
    times = {tool: [] for tool in tools}
    for tool in ("pull", "boto3", "boto3", "pull"):
        shutil.rmtree(out)
        times[tool].append(seconds(command(farm, *tools[tool])))
        assert sum(file.stat().st_size for file in out.rglob("*")) >= job["result"]["size"]
    shutil.rmtree(out)
    farm.http.delete(f"/jobs/{job['id']}").raise_for_status()
    ratio = sum(times["pull"]) / sum(times["boto3"])
    runs = "; ".join(f"{tool} {first:.2f} and {second:.2f} s" for tool, (first, second) in times.items())
    print(f"{megabytes} MB: {runs}; ratio {ratio:.2f}; pull's memory {memory / 1e6:.0f} MB")


def another_bundle(result, result_id):
    manifest = json.loads(result["manifest"])
    manifest["files"][0] |= {"sha256": result_id, "size": 10**6 + int(result_id, 16)}
    return {"id": result_id, "prefix": result_id, "manifest": json.dumps(manifest)}


def time_lists_and_pages(farm, page, scale):
    """Adds 1,000 jobs, 20 of them of one model, and a log of 100 kB, each times `scale`."""
    manifest = json.loads((Path(__file__).parents[1] / "tests/released/0.1.0/manifest.json").read_bytes())
    quality = manifest["quality"] | {"digest": "same"}
    model = farm.model(report="<h1>Report</h1>", manifest={"layers": manifest["layers"], "quality": quality})
    job_id = farm.wait(farm.submit(model))["id"]
    with farm.database.write() as session:
        job = dict(session.execute(select(JobRow.__table__).filter_by(id=job_id)).mappings().one())
        session.execute(text("DELETE FROM jobs WHERE id LIKE '0000%'"))
        session.execute(text("DELETE FROM results WHERE id LIKE '0000%'"))
        result = dict(session.execute(select(ResultRow.__table__).filter_by(id=job_id)).mappings().one())
        ids = [f"{number:024x}" for number in range(1000 * scale)]
        compared, others = ids[: 20 * scale - 1], ids[20 * scale - 1 :]
        session.execute(insert(ResultRow), [result | another_bundle(result, one) for one in compared])
        session.execute(insert(JobRow), [job | {"id": one, "result_id": one} for one in compared])
        session.execute(insert(JobRow), [job | {"id": one, "model": "org/other"} for one in others])
        session.execute(insert(LogRow), [{"job_id": job_id, "text": ("word " * 19 + "end.\n") * 10}] * 100 * scale)
    print(f"{1000 * scale} jobs, {20 * scale} results of one model, a log of {100 * scale} kB:")
    print(f"  jobs: {median(command(farm, *VLMFARM, 'jobs')):.2f} s")
    print(f"  jobs --limit {1000 * scale}: {seconds(command(farm, *VLMFARM, 'jobs', f'--limit={1000 * scale}')):.2f} s")

    def load(address, last_drawn):
        page.goto("about:blank")
        page.goto(f"{farm.url}/#/{address}")
        page.wait_for_function(f"() => document.querySelector('{last_drawn}')")

    pages = {"": "table", "new": "fieldset", f"job?id={job_id}": "#log", f"compare?model={model}": "svg"}
    for address, last_drawn in pages.items():
        print(f"  page /{address.partition('?')[0]}: {median(partial(load, address, last_drawn)):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pages", "upload", "pull"], help="pages, upload, pull")
    parser.add_argument("--megabytes", type=int, default=500, help="the usual bundle's size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_cluster() as cluster, Farm(Path(folder), cluster) as farm:
        if "pages" in arguments.parts:
            print(f"--help: {median(command(farm, *VLMFARM, '--help'), runs=7):.2f} s")
            with chromium() as browser:
                page = browser.new_page()
                for scale in (1, 10):
                    time_lists_and_pages(farm, page, scale)
        for scale in (1, 10):
            if "upload" in arguments.parts:
                time_upload(farm, 100 * scale)
            if "pull" in arguments.parts:
                time_pull(farm, arguments.megabytes * scale)


if __name__ == "__main__":
    main()
