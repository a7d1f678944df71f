"""Real PostgreSQL, Valkey and SeaweedFS servers on loopback, which can be killed and started again."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import boto3
import psycopg
import redis
from botocore.config import Config

from tests.support.programs import NOBODY


def free_port():
    """Below the range of outgoing connections, so that none takes the port while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, what="the condition", timeout=120, interval=0.05):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self, program):
        self.program = program
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"vlmfarm-{program.name}-"))
        self.account = {}
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        if self.process is None:
            with (self.folder / "log").open("ab") as log:
                self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=log, stderr=log, **self.account)
            wait_until(self._is_ready, self.program.name, interval=0.1)

    def stop(self):
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def _is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.program} ended: {(self.folder / 'log').read_text()[-2000:]}")
        with suppress(Exception):
            self.ping()
            return True
        return False


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # no checkpoint: the next start recovers as from a crash

    def __init__(self, initdb):
        super().__init__(initdb.with_name("postgres"))
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.account = NOBODY
            os.chown(self.folder, NOBODY["user"], NOBODY["group"])
        command = [self.program.with_name("initdb"), "-D", "data", "-U", "vlmfarm", "-A", "trust", "-E", "UTF8"]
        subprocess.run(
            [*command, "--no-locale", "--no-sync"],
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self.account,
        )

    def command(self):
        return [self.program, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "200"]

    def url(self, database):
        return f"postgresql://vlmfarm:database-password@127.0.0.1:{self.port}/{database}"

    def ping(self):
        psycopg.connect(self.url("postgres"), connect_timeout=2).close()

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class Valkey(Server):
    def __init__(self, program):
        super().__init__(program)
        self._databases = iter(range(1, 1000))

    def command(self):
        return [self.program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--databases", "1000"]

    def ping(self):
        with redis.Redis(port=self.port, host="127.0.0.1", retry=None) as client:
            client.ping()

    def flush(self):
        with redis.Redis(port=self.port, host="127.0.0.1") as client:
            client.flushall()

    def new_database(self):
        """The URL of an empty database."""
        return f"redis://127.0.0.1:{self.port}/{next(self._databases)}"


class SeaweedFS(Server):
    """It has one bucket, since each takes volumes of its own."""

    bucket = "vlmfarm"

    def __init__(self, program):
        super().__init__(program)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.account = {"env": os.environ | self.environment}  # it takes its one user from the AWS variables
        self._ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self._ports += [f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        self.client = boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
            config=Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 1}),
        )

    def command(self):
        return [
            *(self.program, f"-logdir={self.folder}", "server", "-s3", f"-dir={self.folder}", *self._ports),
            *(
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-master.peers=none",
                "-master.electionTimeout=500ms",
                "-master.heartbeatInterval=100ms",
            ),
            *("-volume.max=100", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"),
            *(f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")),
        ]

    def stop(self):
        super().stop()
        for votes in self.folder.glob("m[0-9]*"):  # with these, the next start waits 13 s for an election
            shutil.rmtree(votes)

    def ping(self):
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=self.bucket)
        self.client.put_object(Bucket=self.bucket, Key="ready", Body=bytes(4096))  # a small one would need no volume

    def new_prefix(self):
        """The URL of an empty prefix."""
        return f"s3://{self.bucket}/{uuid.uuid4().hex}"
