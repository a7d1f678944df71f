"""Three teams' jobs under many faults, on real servers and workers: python -m benchmarks.farm_soak

The seed fixes the jobs and the order of the faults. It exits 1 unless every job ended once, whole, seen by its own team
alone, and left nothing.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from random import Random

from sqlalchemy import func, select

from benchmarks.farm_audit import Expected, audit, call, read, watch_results
from benchmarks.farm_faults import Faults
from tests.support.farm import TINY_REPOSITORY, Farm, running_cluster
from tests.support.hub import running_hub
from tests.support.inputs import encoded, noise, zipped
from tests.support.services import wait_until
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.records.tokens import create_token
from vlmfarm_storage.tables import AttemptRow, JobRow, SweepRow

LEASE_SECONDS = 8
BACKLOG = 60
TEAMS = {"red": 6, "green": 3, "blue": 1}
"""With their shares of the jobs."""
SETTINGS = {"lease_seconds": LEASE_SECONDS, "visibility_timeout_seconds": 2, "max_attempts": 20, "stall_seconds": 20}
FAULTS_IN_10000_JOBS = {
    "kill_worker": 60,
    "drain_worker": 30,
    "freeze_worker": 50,
    "kill_engine": 150,
    "stop_engine": 30,
    "kill_api": 15,
    "flush_redis": 80,
    "duplicate_messages": 80,
    "restart_redis": 20,
    "restart_postgresql": 20,
    "restart_s3": 12,
    "full_disk": 80,
    "outlast_visibility_timeout": 20,
    "silent_connections": 15,
    "event_streams": 16,
    "unpacking_archives": 10,
    "downloads_from_frozen_s3": 12,
    "silent_source": 40,
    "hub_error_while_sizing": 30,
    "cancel_near_the_end": 120,
    "hold_and_release": 60,
    "delete_with_upload": 50,
}
_SCRIPTS = {
    "full_disk": {"faults": ["disk_full"]},
    "outlast_visibility_timeout": {"seconds": 15},
    "cancel_near_the_end": {"hold": True, "seconds": 0},
}


class Clients:
    """The teams' requests. A method that is named after a fault sends a job, and follows it as that fault needs."""

    def __init__(self, farm, hub, faults):
        self.farm, self.hub, self.faults = farm, hub, faults
        self.tokens = {
            team: {"Authorization": f"Bearer {create_token(farm.database, team, 'submit', team)}"} for team in TEAMS
        }
        self.expected = {}

    def run(self, fault, random):
        team = random.choices(list(TEAMS), TEAMS.values())[0]
        script = {"seconds": random.uniform(0, 1.5), "size": random.choice([1000] * 199 + [20 * 2**20])}
        script |= {"progress": random.random() < 0.01, "child": random.random() < 0.1}
        model = self.farm.model(**script | _SCRIPTS.get(fault, {}))
        if hasattr(self, fault):
            getattr(self, fault)(team, model, random)
        else:
            self._submit(team, model)
            if hasattr(self.faults, fault):
                getattr(self.faults, fault)(random)

    def event_streams(self, team, model, random):
        self.faults.event_streams(random, self._submit(team, model))

    def downloads_from_frozen_s3(self, team, model, random):
        self._wait(job_id := self._submit(team, model))
        self.faults.downloads_from_frozen_s3(random, job_id)

    def silent_source(self, team, model, random):
        job_id = self._submit(team, f"silent/{random.randrange(3)}", priority=100)
        time.sleep(20)
        self._cancel(job_id)

    def hub_error_while_sizing(self, team, model, random):
        self.hub.publish(name := f"org/{model.folder.name}", TINY_REPOSITORY)
        self.hub.refusals[name] = 503
        job_id = self._submit(team, name)
        wait_until(lambda: self._job(job_id)["estimate"], "the estimate", timeout=900, interval=0.3)
        self._cancel(job_id)  # The quick engine reads only folders.

    def cancel_near_the_end(self, team, model, random):
        job_id = self._submit(team, model)
        wait_until(model.runs, "the job's turn", timeout=900)
        model.release()
        time.sleep(random.uniform(0, 0.8))
        self._cancel(job_id)

    def hold_and_release(self, team, model, random):
        self._wait(job_id := self._submit(team, model, hold=True))
        self.expected[job_id].is_held = random.random() < 0.5
        for other in TEAMS.keys() - {team}:
            assert self._call(other, "POST", f"/jobs/{job_id}/release").status_code == 404
        if not self.expected[job_id].is_held:
            self._call(team, "POST", f"/jobs/{job_id}/release").raise_for_status()

    def delete_with_upload(self, team, model, random):
        archive = zipped({f"{model.folder.name}.png": encoded(noise(1))})
        upload = self._call(team, "POST", "/datasets", content=archive).raise_for_status().json()["id"]
        self._wait(job_id := self._submit(team, model, quality={"dataset": upload}))
        for path in (f"/jobs/{job_id}", f"/datasets/{upload}"):
            assert self._call(team, "DELETE", path).status_code in (204, 404)  # 404 if the first answer was lost
        self.expected[job_id].status = None

    def _call(self, team, method, path, **options):
        return call(
            self.farm, method, path, headers=self.tokens[team] | {"Idempotency-Key": uuid.uuid4().hex}, **options
        )

    def _submit(self, team, model, **fields):
        job_id = self._call(team, "POST", "/jobs", json={"model": str(model), **fields}).raise_for_status().json()["id"]
        self.expected[job_id] = Expected(team)
        return job_id

    def _job(self, job_id):
        return self._call(self.expected[job_id].team, "GET", f"/jobs/{job_id}").json()

    def _wait(self, job_id):
        wait_until(lambda: self._job(job_id)["finished_at"], "the job's end", timeout=900, interval=1)

    def _cancel(self, job_id):
        answer = self._call(self.expected[job_id].team, "POST", f"/jobs/{job_id}/cancel")
        self.expected[job_id].status = {200: "cancelled", 409: "succeeded"}[answer.status_code]


def unfinished(farm):
    return read(farm, select(func.count()).where(JobRow.status.in_(("queued", "running"))))[0][0]


def run_plan(farm, clients, plan, random):
    """Gives the errors of the clients themselves."""
    with ThreadPoolExecutor(200) as pool:
        injected = []
        for number, fault in enumerate(plan):
            if number % 10 == 0:
                wait([future for kind, future in injected[-20:-10] if kind == "none"])
                wait_until(lambda: unfinished(farm) < BACKLOG, "the backlog to shrink", timeout=600, interval=0.2)
            if number % 500 == 0:
                print(f"{time.strftime('%X')} {number} jobs sent", file=sys.stderr, flush=True)
            injected.append((fault, pool.submit(clients.run, fault, Random(random.random()))))
    return [f"{fault}: {future.exception()!r}" for fault, future in injected if future.exception()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000, help="a tenth of them come with a fault")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random = Random(options.seed)
    plan = [fault for fault, count in FAULTS_IN_10000_JOBS.items() for _ in range(-(-count * options.jobs // 10_000))]
    plan = random.sample(plan + ["none"] * (options.jobs - len(plan)), options.jobs)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster() as cluster,
        running_hub() as hub,
        Farm(
            folder,
            cluster,
            workers=0,
            environment=hub.environment(folder),
            admin_token=uuid.uuid4().hex,
            worker_slots=2,
            **SETTINGS,
        ) as farm,
        ThreadPoolExecutor(1) as background,
    ):
        os.environ.update(cluster.seaweedfs.environment)
        store, faults, stop = open_store(farm.settings["store_url"]), Faults(farm, LEASE_SECONDS), threading.Event()
        clients = Clients(farm, hub, faults)
        farm.workers = [faults.start_node(number) for number in range(options.workers)]
        farm.wait_for_workers(options.workers)
        watcher = background.submit(watch_results, farm, store, stop)
        try:
            errors = run_plan(farm, clients, plan, random)
            with suppress(TimeoutError):  # the audit names what is stuck
                wait_until(lambda: not unfinished(farm), timeout=600, interval=1)
                wait_until(lambda: not read(farm, select(SweepRow.id).limit(1)), timeout=300, interval=1)
        finally:
            stop.set()
        findings = audit(farm, store, clients.expected, clients.tokens)
        findings |= {"half visible": watcher.result(), "no answer from /healthz": faults.unanswered, "clients": errors}
        tracebacks = [line for line in farm.log().splitlines() if "Traceback" in line]
        outcomes = dict(read(farm, select(AttemptRow.outcome, func.count()).group_by(AttemptRow.outcome)))

    ends = Counter(job.status or "deleted" for job in clients.expected.values())
    report = {"seconds": round(time.monotonic() - started), "jobs": ends, "attempts": outcomes}
    print(json.dumps(report | {"faults": Counter(fault for fault in plan if fault != "none")}, indent=1))
    print(json.dumps(findings, indent=1, default=str), *{line[-200:]: line for line in tracebacks}.values(), sep="\n")
    sys.exit(any(findings.values()))


if __name__ == "__main__":
    main()
