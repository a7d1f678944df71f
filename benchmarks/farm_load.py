"""The API under load, the wait for an idle worker, and scaling with workers: python -m benchmarks.farm_load"""

import argparse
import http.client
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from sqlalchemy import select, text

from tests.support.farm import Farm, running_cluster
from tests.support.services import wait_until
from vlmfarm_storage.tables import JobRow

CLIENTS = 32
TABLE_SIZE = 100_000
ROUNDS = 2
# Ended jobs, each with its result and events, all older than any that the API takes.
FILL = (
    """INSERT INTO results (id, prefix, uri, size, kl, top1, manifest, created_at)
       SELECT lpad(to_hex(n), 24, '0'), 'bundles/' || n, 's3://old/' || n, 1, 0.1, 0.9, '', now()
       FROM generate_series(1, :count) n""",
    """INSERT INTO jobs (id, model, priority, spec, status, progress, message, result_id, attempt, failures,
                         created_at, due_at, deadline_at)
       SELECT id, 'org/old', 0, '{}', 'succeeded', 1, '', id, 1, 0, now(), now(), now() FROM results""",
    """INSERT INTO events (job_id, time, kind, attempt, progress, message)
       SELECT id, now(), kind, 1, 0, '' FROM results, unnest(ARRAY['queued', 'started', 'succeeded']) kind""",
    "ANALYZE",
)


def hammer(farm, request, seconds):
    """The latency of each request that the clients could make in that time."""

    def client(_):
        connection, latencies = http.client.HTTPConnection("127.0.0.1", farm.port), []
        while (started := time.perf_counter()) < end:
            connection.request(*request(), headers={"Content-Type": "application/json"})
            answer = connection.getresponse()
            assert answer.read()
            assert answer.status < 300, answer.status
            latencies.append(time.perf_counter() - started)
        return latencies

    end = time.perf_counter() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        return [latency for latencies in pool.map(client, range(CLIENTS)) for latency in latencies]


def requests_to(farm):
    for _ in range(50):  # a page's worth, so that both lists are as long
        farm.submit("org/model")
    with farm.database.read() as session:
        ids = session.scalars(select(JobRow.id).filter_by(status="queued")).all()
    return {
        "submit": lambda: ("POST", "/jobs", json.dumps({"model": "org/model"})),
        "read": lambda: ("GET", f"/jobs/{random.choice(ids)}"),
        "list": lambda: ("GET", "/jobs"),
        "list by status": lambda: ("GET", "/jobs?status=queued"),
    }


def measure_api(folder, cluster, seconds):
    with Farm(f"{folder}/empty", cluster, workers=0) as empty, Farm(f"{folder}/full", cluster, workers=0) as full:
        with full.database.write() as session:
            for statement in FILL:
                session.execute(text(statement), {"count": TABLE_SIZE})
            session.execute(text("CHECKPOINT"))
        requests = {farm: requests_to(farm) for farm in (empty, full)}
        for name in requests[empty]:
            latencies = {empty: [], full: []}
            for farm in (empty, full) * ROUNDS:
                latencies[farm] += hammer(farm, requests[farm][name], seconds / ROUNDS)
            ratio = statistics.mean(latencies[full]) / statistics.mean(latencies[empty])
            print(f"{name}: empty {summary(latencies[empty])}; full {summary(latencies[full])}; time x{ratio:.2f}")


def summary(latencies):
    return (
        f"{CLIENTS / statistics.mean(latencies):.0f}/s, p99 {statistics.quantiles(latencies, n=100)[98] * 1000:.0f} ms"
    )


def seconds_between(earlier, later):
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def time_batch(farm, count, seconds):
    models = [farm.model(seconds=seconds) for _ in range(count)]
    job_ids = [farm.submit(model) for model in models]
    wait_until(lambda: not sum(farm.get("/queue")["counts"][status] for status in ("queued", "running")), interval=1)
    jobs = [farm.wait(job_id) for job_id in job_ids]
    return seconds_between(jobs[0]["created_at"], max(job["finished_at"] for job in jobs))


def time_cancel(farm):
    model = farm.model(hold=True)
    job_id = farm.submit(model)
    model.wait_for_run()
    started = time.perf_counter()
    farm.http.post(f"/jobs/{job_id}/cancel").raise_for_status()
    wait_until(lambda: not farm.engine_processes())
    return time.perf_counter() - started


def measure_workers(folder, cluster, count, seconds):
    with Farm(f"{folder}/workers", cluster) as farm:
        jobs = [farm.wait(farm.submit()) for _ in range(20)]
        waits = [seconds_between(job["created_at"], job["started_at"]) for job in jobs]
        print(f"start on an idle worker: median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s")
        print(f"cancel until the engine is gone: longest {max(time_cancel(farm) for _ in range(3)):.2f} s")
        alone = time_batch(farm, count, seconds)
        for _ in range(7):
            farm.start_worker()
        farm.wait_for_workers(8)
        time_batch(farm, 8, 1)  # as the first worker has, each makes its first connection to S3
        together = time_batch(farm, count, seconds)
        print(
            f"{count} jobs of {seconds} s: 1 worker {alone:.1f} s, 8 workers {together:.1f} s, x{alone / together:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("api", "workers"))
    parser.add_argument("--seconds", type=float, default=4, help="for each kind of request on each table")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_cluster() as cluster:
        if options.only != "workers":
            measure_api(folder, cluster, options.seconds)
        if options.only != "api":
            measure_workers(folder, cluster, count=16, seconds=5)


if __name__ == "__main__":
    main()
