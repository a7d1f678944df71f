"""The faults that the soak picks from. Each leaves the farm as able as it found it."""

import json
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress

import psutil
import redis

from tests.support.farm import kill


class Faults:
    def __init__(self, farm, lease_seconds):
        self.farm = farm
        self.lease_seconds = lease_seconds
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
        with self._in_use[number]:
            self.farm.workers[number].send_signal(signal.SIGSTOP)
            time.sleep(self.lease_seconds + random.uniform(2, 6))
            self.farm.workers[number].send_signal(signal.SIGCONT)

    def kill_engine(self, random):
        for _ in range(600):
            if engines := self.farm.engine_processes():
                with suppress(psutil.NoSuchProcess):
                    return random.choice(engines).kill()
            time.sleep(0.1)
        raise TimeoutError("no engine ran")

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
            messages = [json.dumps(json.loads(held)[0]) for held in client.hvals("unacked")]
            for message in 3 * (messages + client.lrange("vlmfarm", 0, 4)):
                client.lpush("vlmfarm", message)

    def restart_redis(self, random):
        self._restart(self.farm.cluster.valkey, random)

    def restart_postgresql(self, random):
        self._restart(self.farm.cluster.postgres, random)

    def restart_s3(self, random):
        self._restart(self.farm.cluster.seaweedfs, random)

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
