"""Many jobs under many faults, on real servers and workers: python -m benchmarks.farm_soak

The seed fixes the jobs and the order of the faults. It exits 1 unless every job ended once, whole, and left nothing.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import httpx
from sqlalchemy import func, select

from benchmarks.farm_faults import Faults
from tests.support.farm import Farm, running_cluster
from tests.support.services import wait_until
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.jobs import ENDED
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.tables import AttemptRow, EventRow, JobRow, ResultRow, SweepRow
from vlmfarm_workers.publishing import is_intact

LEASE_SECONDS = 8
BACKLOG = 40
TRIES = 400
FAULTS = {
    "kill_worker": 14,
    "drain_worker": 6,
    "freeze_worker": 10,
    "kill_engine": 20,
    "kill_api": 5,
    "flush_redis": 8,
    "duplicate_messages": 8,
    "restart_redis": 5,
    "restart_postgresql": 6,
    "restart_s3": 4,
    "full_disk": 8,
    "cancel_near_the_end": 20,
    "outlast_visibility_timeout": 6,
}


def post(farm, path, **options):
    """Tries until the API gives a firm answer, as a client would."""
    for _ in range(TRIES):
        with suppress(httpx.TransportError):
            if (answer := farm.http.post(path, **options)).status_code != 503:
                return answer
        time.sleep(0.3)
    raise TimeoutError("the API did not come back")


def read(farm, query):
    for _ in range(TRIES):
        with suppress(VlmfarmError), farm.database.read() as session:
            return session.execute(query).all()
        time.sleep(0.3)
    raise TimeoutError("the database did not come back")


def unfinished(farm):
    return read(farm, select(func.count()).where(JobRow.status.not_in(ENDED)))[0][0]


def submit(farm, random, fault):
    script = {"seconds": random.uniform(0, 1.5), "size": random.choice([1000] * 49 + [20 * 2**20])}
    script |= {"progress": random.random() < 0.03, "child": random.random() < 0.1}
    script |= {
        "full_disk": {"faults": ["disk_full"]},
        "outlast_visibility_timeout": {"seconds": 15},
        "cancel_near_the_end": {"hold": True, "seconds": 0},
    }.get(fault, {})
    model = farm.model(**script)
    answer = post(farm, "/jobs", json={"model": str(model)}, headers={"Idempotency-Key": model.folder.name})
    return answer.raise_for_status().json()["id"], model


def cancel_near_the_end(farm, job_id, model, random):
    wait_until(model.runs, "the job's turn", timeout=900)
    model.release()
    time.sleep(random.uniform(0, 0.8))
    return job_id, {200: "cancelled", 409: "succeeded"}[post(farm, f"/jobs/{job_id}/cancel").status_code]


def watch_results(farm, store, stop):
    """The results that lacked a file when they first became visible."""
    seen, half_visible = set(), []
    while not stop.wait(0.2):
        for (prefix,) in set(read(farm, select(ResultRow.prefix))) - seen:
            [(manifest,)] = read(farm, select(ResultRow.manifest).filter_by(prefix=prefix))
            with suppress(VlmfarmError):
                half_visible += [] if is_intact(store, prefix, manifest) else [prefix]
                seen.add((prefix,))
    return half_visible


def run_jobs(farm, faults, plan, random):
    """Gives the status that each accepted job must end with."""
    expected, injected = {}, []
    with ThreadPoolExecutor(64) as pool:
        for fault in plan:
            wait_until(lambda: unfinished(farm) < BACKLOG, "the backlog to shrink", timeout=600, interval=0.2)
            job_id, model = submit(farm, random, fault)
            expected[job_id] = "succeeded"
            own_random = Random(random.random())
            if fault == "cancel_near_the_end":
                injected.append(pool.submit(cancel_near_the_end, farm, job_id, model, own_random))
            elif hasattr(faults, fault):
                injected.append(pool.submit(getattr(faults, fault), own_random))
    return expected | dict(filter(None, (future.result() for future in injected)))


def audit(farm, store, expected):
    statuses = dict(read(farm, select(JobRow.id, JobRow.status)))
    ends = Counter(job_id for (job_id,) in read(farm, select(EventRow.job_id).where(EventRow.kind.in_(ENDED))))
    manifests = Counter(key.split("/")[1].split("-")[0] for key in farm.stored_files() if key.endswith("manifest.json"))
    return {
        "lost or wrongly ended": [job_id for job_id, status in expected.items() if statuses.get(job_id) != status],
        "accepted twice": list(statuses.keys() - expected.keys()),
        "not ended exactly once": [job_id for job_id in statuses if ends[job_id] != 1],
        "not published exactly once": [
            job_id for job_id, status in statuses.items() if manifests[job_id] != (status == "succeeded")
        ],
        "wrong checksums": [
            f"{prefix}/{file['path']}"
            for prefix, manifest in read(farm, select(ResultRow.prefix, ResultRow.manifest))
            for file in json.loads(manifest)["files"]
            if hashlib.sha256(store.read(f"{prefix}/{file['path']}")).hexdigest() != file["sha256"]
        ],
        "left over": farm.disorder(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random = Random(options.seed)
    plan = [*Counter(FAULTS).elements(), *["none"] * (options.jobs - sum(FAULTS.values()))]
    plan = random.sample(plan, options.jobs)
    settings = {"lease_seconds": LEASE_SECONDS, "visibility_timeout_seconds": 2, "max_attempts": 20}

    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster() as cluster,
        Farm(folder, cluster, workers=0, **settings) as farm,
        ThreadPoolExecutor(1) as background,
    ):
        os.environ.update(cluster.seaweedfs.environment)
        store, faults, stop = open_store(farm.settings["store_url"]), Faults(farm, LEASE_SECONDS), threading.Event()
        farm.workers = [faults.start_node(number) for number in range(options.workers)]
        farm.wait_for_workers(options.workers)
        watcher = background.submit(watch_results, farm, store, stop)
        try:
            expected = run_jobs(farm, faults, plan, random)
            with suppress(TimeoutError):  # the audit names what is stuck
                wait_until(lambda: not unfinished(farm), timeout=600, interval=1)
                wait_until(lambda: not read(farm, select(SweepRow.id).limit(1)), timeout=300, interval=1)
        finally:
            stop.set()
        findings = audit(farm, store, expected) | {"half visible": watcher.result()}
        tracebacks = [line for line in farm.log().splitlines() if "Traceback" in line][:5]
        outcomes = dict(read(farm, select(AttemptRow.outcome, func.count()).group_by(AttemptRow.outcome)))

    report = {"seconds": round(time.monotonic() - started), "jobs": Counter(expected.values()), "attempts": outcomes}
    print(json.dumps(report | {"faults": Counter(fault for fault in plan if fault != "none")}, indent=1))
    print(json.dumps(findings, indent=1, default=str), *tracebacks, sep="\n")
    sys.exit(any(findings.values()))


if __name__ == "__main__":
    main()
