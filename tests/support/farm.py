"""Farms of real processes, started through the command line.

    with Farm(folder) as farm:                                     # embedded: `vlmfarm serve`
    with Farm(folder, Cluster(postgres, valkey, seaweedfs)) as farm:   # `vlmfarm api` and `vlmfarm worker`

They run the quick engine unless `real_engine` is set. Other keywords are settings. Jobs may read `farm.sources`.
"""

import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from sqlalchemy import select

from tests.support.programs import find_program
from tests.support.services import Postgres, SeaweedFS, Valkey, free_port, wait_until
from vlmfarm_core.jobs import ENDED
from vlmfarm_core.settings import Settings
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import ResultRow

QUICK_ENGINE = [sys.executable, "-S", "-P", str(Path(__file__).with_name("quick_engine.py"))]
TINY_CONFIG = {"text_config": {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 100}}
TINY_REPOSITORY = {"config.json": json.dumps(TINY_CONFIG).encode(), "model.safetensors": bytes(9)}


class Cluster(NamedTuple):
    postgres: Postgres
    valkey: Valkey
    seaweedfs: SeaweedFS


@contextmanager
def running_cluster():
    """For benchmarks. Tests share one through the fixture `cluster`."""
    with (
        Postgres(find_program("postgresql", "initdb")) as postgres,
        Valkey(find_program("valkey-server", "valkey-server", "redis-server")) as valkey,
        SeaweedFS(find_program("seaweedfs", "weed")) as seaweedfs,
    ):
        yield Cluster(postgres, valkey, seaweedfs)


class QuickModel:
    """A model's folder for the quick engine, which has the list of what `script` may say."""

    def __init__(self, sources, config=TINY_CONFIG, weights_size=1000, **script):
        self.folder = sources / uuid.uuid4().hex
        self.folder.mkdir(parents=True)
        (self.folder / "config.json").write_text(json.dumps(config))
        (self.folder / "script.json").write_text(json.dumps(script))
        with (self.folder / "model.safetensors").open("wb") as weights:
            weights.truncate(weights_size)

    def __str__(self):
        return str(self.folder)

    def runs(self):
        path = self.folder / "runs.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_for_run(self, number=1):
        return wait_until(lambda: self.runs()[number - 1 :], f"run {number} of the engine")[0]

    def release(self):
        (self.folder / "release").touch()


class Farm:
    def __init__(self, folder, cluster=None, *, workers=1, real_engine=False, environment=(), **settings):
        self.folder, self.cluster = Path(folder), cluster
        self.sources, self.data_dir = self.folder / "sources", self.folder / "data"
        self.sources.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api, self.workers = None, []
        self.wrapper = []  # a command to start each process through
        self._worker_count = workers

        defaults = {"data_dir": self.data_dir, "source_roots": self.sources, "url": self.url, "worker_slots": 1}
        if not real_engine:
            defaults |= {"engine_command": json.dumps(QUICK_ENGINE), "retry_seconds": 0.1}
        if cluster:
            defaults |= {"database_url": cluster.postgres.new_database(), "store_url": cluster.seaweedfs.new_prefix()}
            defaults |= {"broker_url": cluster.valkey.new_database()}
        self.settings = defaults | settings
        self.environment = os.environ | (cluster.seaweedfs.environment if cluster else {}) | dict(environment)
        self.environment |= _variables(self.settings)
        self.database = Database(self.settings.get("database_url", Settings(data_dir=self.data_dir).database_url))
        token = settings.get("admin_token")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __enter__(self):
        try:
            if self.cluster:
                self.database.migrate()
                for _ in range(self._worker_count):
                    self.start_worker()
            self.start_api()
            self.wait_for_workers(self._worker_count)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in filter(None, (self.api, *self.workers)):
            kill(process)
        self.http.close()
        self.database.engine.dispose()

    # Processes

    def spawn(self, *arguments, **settings):
        with (self.folder / "log").open("ab") as log:
            command = [*self.wrapper, sys.executable, "-m", "vlmfarm", *arguments]
            return subprocess.Popen(command, env=self.environment | _variables(settings), stdout=log, stderr=log)

    def start_api(self):
        self.api = self.spawn("api" if self.cluster else "serve", "--port", str(self.port))
        wait_until(self._is_listening, "the API")

    def start_worker(self, **options):
        self.workers.append(self.spawn("worker", **options))
        return self.workers[-1]

    def wait_for_workers(self, count):
        wait_until(lambda: len(self.get("/workers")["items"]) == count, f"{count} workers", interval=0.2)

    def worker_of(self, run):
        return next(worker for worker in self.workers if worker.pid == run["worker"])

    def engine_processes(self):
        """Engines and their children, whoever their parent now is."""
        commands = ((process, process.info["cmdline"]) for process in psutil.process_iter(["cmdline"]))
        request = re.compile(f"{re.escape(str(self.data_dir))}/.*/request.json")
        return [process for process, command in commands if command and request.fullmatch(command[-1])]

    def log(self):
        return (self.folder / "log").read_text()

    def _is_listening(self):
        assert self.api.poll() is None, self.log()
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success

    # Jobs

    def model(self, **script):
        return QuickModel(self.sources, **script)

    def get(self, path, **parameters):
        return self.http.get(path, params=parameters).raise_for_status().json()

    def submit(self, model=None, **fields):
        """Gives the job's id."""
        answer = self.http.post("/jobs", json={"model": str(model or self.model()), **fields})
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}")

    def events(self, job_id, *kinds):
        return [event for event in self.get(f"/jobs/{job_id}/events")["items"] if not kinds or event["kind"] in kinds]

    def wait(self, job_id, status="succeeded", timeout=180):
        """Gives the job once it has ended, which must be with `status` unless that is None."""
        job = wait_until(lambda: (job := self.job(job_id))["status"] in ENDED and job, "the end", timeout, 0.1)
        assert status in (None, job["status"]), (job["error"], self.http.get(f"/jobs/{job_id}/logs").text[-3000:])
        return job

    def download(self, job_id, folder):
        """Fetches the bundle, and checks every file against its checksum."""
        for artifact in self.get(f"/jobs/{job_id}/artifacts")["items"]:
            content = self.http.get(artifact["url"]).raise_for_status().content
            assert hashlib.sha256(content).hexdigest() == artifact["sha256"], artifact["path"]
            (folder / artifact["path"]).parent.mkdir(parents=True, exist_ok=True)
            (folder / artifact["path"]).write_bytes(content)
        return folder

    # What must hold whenever no job is running

    def stored_files(self):
        if not self.cluster:
            store = self.data_dir / "store"
            return {path.relative_to(store).as_posix() for path in store.rglob("*") if path.is_file()}
        prefix = self._s3_place()["Prefix"]
        pages = self.cluster.seaweedfs.client.get_paginator("list_objects_v2").paginate(**self._s3_place())
        return {entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", [])}

    def unfinished_uploads(self):
        if not self.cluster:
            return []
        return self.cluster.seaweedfs.client.list_multipart_uploads(**self._s3_place()).get("Uploads", [])

    def disorder(self):
        """Whatever is stored or running that should not be, or is missing."""
        with self.database.read() as session:
            published = {
                f"{result.prefix}/{file['path']}"
                for result in session.scalars(select(ResultRow))
                for file in [*json.loads(result.manifest)["files"], {"path": "manifest.json"}]
            }
        stored = {key for key in self.stored_files() if not key.startswith(("datasets/", "store-id"))}
        found = {
            "missing files": published - stored,
            "orphan files": stored - published,
            "unfinished uploads": self.unfinished_uploads(),
            "orphan processes": self.engine_processes(),
            "scratch": [path for path in self.data_dir.glob("**/scratch/workers/*/*") if path.name != "lock"],
        }
        return {kind: things for kind, things in found.items() if things}

    def assert_tidy(self):
        try:
            wait_until(lambda: not self.disorder(), interval=0.3, timeout=90)
        except TimeoutError:
            raise AssertionError(self.disorder()) from None

    def _s3_place(self):
        bucket, prefix = self.settings["store_url"].removeprefix("s3://").split("/", 1)
        return {"Bucket": bucket, "Prefix": f"{prefix}/"}


def kill(process):
    process.send_signal(signal.SIGKILL)
    process.wait()


@contextmanager
def frozen(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def open_request(url, body=None, **headers):
    """A socket on which a GET, or a POST of `body`, has been sent and nothing read."""
    address = httpx.URL(url)
    headers |= {"Host": address.netloc.decode(), "Content-Length": len(body or b"")}
    lines = [f"{'POST' if body else 'GET'} {address.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    connection = socket.create_connection((address.host, address.port), timeout=120)
    connection.sendall("\r\n".join([*lines, "\r\n"]).encode() + (body or b""))
    return connection


def _variables(settings):
    return {f"VLMFARM_{name.upper()}": str(value) for name, value in settings.items()}
