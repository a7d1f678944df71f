"""The faults that the soak picks from. Each leaves the farm as able as it found it."""

import io
import json
import signal
import socket
import threading
import time
import zipfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cached_property

import httpx
import psutil
import redis

from tests.support.farm import frozen, kill, open_request


class Faults:
    def __init__(self, farm, lease_seconds):
        self.farm = farm
        self.lease_seconds = lease_seconds
        self.unanswered = []
        """The faults during which /healthz gave no answer."""
        self._in_use = defaultdict(threading.Lock)  # two faults may overlap, but not on one process

    def start_node(self, number):
        """Each worker has a data folder of its own, as on a node of its own."""
        return self.farm.spawn("worker", data_dir=self.farm.data_dir / f"node-{number}")

    def kill_worker(self, random):
        self._replace_worker(random, signal.SIGKILL)

    def drain_worker(self, random):
        self._replace_worker(random, signal.SIGTERM)

    def freeze_worker(self, random):
        number = self._busy_worker(random)
        with self._in_use[number], frozen(self.farm.workers[number]):
            time.sleep(self.lease_seconds + random.uniform(2, 6))

    def kill_engine(self, random):
        self._signal_engine(random, signal.SIGKILL)

    def stop_engine(self, random):
        self._signal_engine(random, signal.SIGSTOP)

    def silent_connections(self, random):
        self._crowd_api("silent_connections", 1100, lambda: socket.create_connection(("127.0.0.1", self.farm.port)))

    def event_streams(self, random, job_id):
        self._crowd_api(
            "event_streams", 500, lambda: self._request(f"/jobs/{job_id}/events", Accept="text/event-stream")
        )

    def unpacking_archives(self, random):
        self._crowd_api("unpacking_archives", 45, lambda: self._request("/datasets", self._zeros))

    def downloads_from_frozen_s3(self, random, job_id):
        with self._in_use[server := self.farm.cluster.seaweedfs]:
            path = f"/jobs/{job_id}/artifacts/manifest.json"
            self._crowd_api("downloads_from_frozen_s3", 45, lambda: self._request(path), server.process)

    def kill_api(self, random):
        with self._in_use["api"]:
            kill(self.farm.api)
            self.farm.start_api()

    def flush_redis(self, random):
        with self._in_use[self.farm.cluster.valkey]:
            self.farm.cluster.valkey.flush()

    def duplicate_messages(self, random):
        """Sends again what has been delivered and not yet acknowledged."""
        with self._in_use[self.farm.cluster.valkey], redis.Redis.from_url(self.farm.settings["broker_url"]) as client:
            for message, _, queue in 3 * [json.loads(held) for held in client.hvals("unacked")]:
                client.lpush(queue, json.dumps(message))

    def restart_redis(self, random):
        self._restart(self.farm.cluster.valkey, random)

    def restart_postgresql(self, random):
        self._restart(self.farm.cluster.postgres, random)

    def restart_s3(self, random):
        self._restart(self.farm.cluster.seaweedfs, random)

    @cached_property
    def _zeros(self):
        """An archive of 2 MB that unpacks to nearly 2 GiB."""
        with (
            zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open("a.jsonl", "w") as file,
        ):
            for _ in range(1900):
                file.write(bytes(2**20))
        return packed.getvalue()

    def _request(self, path, body=None, **headers):
        return open_request(
            self.farm.url + path, body, Authorization=self.farm.http.headers["Authorization"], **headers
        )

    def _crowd_api(self, fault, clients, connect, *to_freeze):
        with self._in_use["api"], frozen(*to_freeze), ExitStack() as connections:
            for _ in range(clients):
                with suppress(ConnectionError):  # refused early, as during an outage of the database
                    connections.enter_context(connect())
            time.sleep(2)
            try:
                self.farm.http.get("/healthz", timeout=5).raise_for_status()
            except httpx.HTTPError:
                self.unanswered.append(fault)

    def _signal_engine(self, random, how):
        for _ in range(600):
            if engines := self.farm.engine_processes():
                with suppress(psutil.NoSuchProcess):
                    return random.choice(engines).send_signal(how)
            time.sleep(0.1)
        raise TimeoutError("no engine ran")

    def _restart(self, server, random):
        with self._in_use[server]:
            server.stop()
            time.sleep(random.uniform(0, 3))
            server.start()

    def _replace_worker(self, random, how):
        number = self._busy_worker(random)
        with self._in_use[number]:
            self.farm.workers[number].send_signal(how)
            self.farm.workers[number].wait()
            self.farm.workers[number] = self.start_node(number)

    def _busy_worker(self, random):
        parents = set()
        for engine in self.farm.engine_processes():
            with suppress(psutil.NoSuchProcess):
                parents.add(engine.ppid())
        busy = [number for number, worker in enumerate(self.farm.workers) if worker.pid in parents]
        return random.choice(busy or range(len(self.farm.workers)))
