"""What one client's load costs the others: python -m benchmarks.farm_neighbours"""

import resource
import statistics
import tempfile
import time
import uuid
from contextlib import ExitStack

from sqlalchemy import text

from benchmarks.farm_load import seconds_between
from tests.support.farm import Farm, open_request, running_cluster
from tests.support.hub import running_hub
from vlmfarm_storage.records.tokens import create_token

STREAMS = 1000
QUEUE = text(
    """INSERT INTO jobs (id, team, model, priority, spec, status, progress, message, attempt, failures, memory, disk,
                         created_at, due_at, deadline_at)
       SELECT lpad(to_hex(:first + n), 24, '0'), 'busy', model, 100, json_build_object('model', model), 'queued', 0, '',
              0, 0, :size, :size, now(), now(), now() + interval '1 day'
       FROM generate_series(1, :count) n, replace(:model, '#', n::text) model"""
)


def queue(farm, first, count, model, size):
    """Straight into the database, which is quicker. # in `model` stands for the job's number."""
    with farm.database.write() as session:
        session.execute(QUEUE, {"first": first, "count": count, "model": str(model), "size": size})


def time_listing(farm):
    times = []
    for _ in range(100):
        started = time.perf_counter()
        farm.get("/jobs")
        times.append(time.perf_counter() - started)
        time.sleep(0.03)
    return statistics.mean(times) * 1000


def measure_streams(farm):
    """Each stream follows a job of its own."""
    queue(farm, 0, STREAMS, "org/too-large", size=2**60)
    idle = time_listing(farm)
    headers = {"Accept": "text/event-stream", "Authorization": farm.http.headers["Authorization"]}
    with ExitStack() as streams:
        for number in range(1, STREAMS + 1):
            stream = streams.enter_context(open_request(f"{farm.url}/jobs/{number:024x}/events", **headers))
            assert stream.recv(12) == b"HTTP/1.1 200"
        print(f"GET /jobs: {idle:.0f} ms idle, {time_listing(farm):.0f} ms beside {STREAMS} event streams")


def measure_unsized(farm, token):
    queue(farm, 10_000, 8999, "silent/#", size=None)
    time.sleep(6)  # until the worker hangs on them
    job = farm.wait(farm.http.post("/jobs", json={"model": str(farm.model())}, headers=token).json()["id"])
    wait = seconds_between(job["created_at"], job["started_at"])
    print(f"start behind the same team's 9,999 jobs that are too large or on a silent hub: {wait:.1f} s")


def measure_turn(farm):
    queue(farm, 20_000, 1000, model := farm.model(hold=True), size=0)
    model.wait_for_run()
    job_id = farm.submit()
    time.sleep(1)
    model.release()
    started = farm.wait(job_id)["started_at"]
    with farm.database.read() as session:
        earlier = text("SELECT count(*) FROM jobs WHERE model = :model AND started_at < CAST(:started AS timestamptz)")
        ahead = session.scalar(earlier, {"model": str(model), "started": started}) - 1
    print(f"of another team's 1,000 queued jobs, {ahead} started first")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster() as cluster,
        running_hub() as hub,
        Farm(folder, cluster, environment=hub.environment(folder), admin_token=uuid.uuid4().hex) as farm,
    ):
        token = {"Authorization": f"Bearer {create_token(farm.database, 'busy', 'submit', 'busy')}"}
        measure_streams(farm)
        measure_unsized(farm, token)
        measure_turn(farm)


if __name__ == "__main__":
    main()
