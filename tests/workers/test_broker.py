import subprocess
import sys

import pytest

from tests.support.services import Valkey, free_port
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_services.broker import Broker

# In a process of its own, since a Celery worker keeps global state.
THREE_MESSAGES = """
import queue, sys, time
from vlmfarm_core.settings import Settings
from vlmfarm_services.broker import Broker
from vlmfarm_storage.messages import TaskMessage, Task

broker, heard = Broker(Settings(data_dir=sys.argv[1], broker_url=sys.argv[2])), queue.Queue()
broker.start_consuming({Task.SIZE: heard.put, Task.COMPRESS: heard.put}, "this", threads=1)
broker.send(TaskMessage(Task.SIZE, "delayed", delay=3))
broker.send(TaskMessage(Task.COMPRESS, "another's", worker="that"))
for message in (TaskMessage(Task.COMPRESS, "own", worker="this"), TaskMessage(Task.SIZE, "anyone's"), None):
    message and broker.send(message)
    print(heard.get(timeout=60))
print(broker.is_consuming)
if hub := (first := broker._worker).hub:
    hub.call_soon(lambda: 1 / 0)
    while broker._worker is first:
        time.sleep(0.1)
broker.send(TaskMessage(Task.SIZE, "after-a-crash"))
while (subject := heard.get(timeout=60)) == "delayed":  # It comes again if the crash lost its acknowledgement.
    pass
print(subject)
"""


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_each_message_runs_its_task_on_its_worker(kind, tmp_path, request):
    url = request.getfixturevalue("valkey").new_database() if kind == "redis" else f"sqla+sqlite:///{tmp_path}/b.db"
    printed = subprocess.check_output([sys.executable, "-c", THREE_MESSAGES, tmp_path, url], text=True)
    assert printed.split() == ["own", "anyone's", "delayed", "True", "after-a-crash"]


def test_a_broker_is_found_through_sentinel(tmp_path, valkey):
    class Sentinel(Valkey):
        def command(self):
            (self.folder / "conf").write_text(f"sentinel monitor farm 127.0.0.1 {valkey.port} 1\n")
            return [self.program, "conf", "--sentinel", "--bind", "127.0.0.1", "--port", str(self.port)]

    with Sentinel(valkey.program) as sentinel:
        url = f"sentinel://127.0.0.1:{sentinel.port}"
        Broker(Settings(data_dir=tmp_path, broker_url=f"{url}?master_name=farm")).check()
        with pytest.raises(VlmfarmError, match="master_name"):
            Broker(Settings(data_dir=tmp_path, broker_url=url))


def test_a_broker_that_is_down_is_named_without_its_password(tmp_path):
    port = free_port()
    with pytest.raises(VlmfarmError, match=f"broker.*{port}") as raised:
        Broker(Settings(data_dir=tmp_path, broker_url=f"redis://:hunter2@127.0.0.1:{port}")).check()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("url", ["redis://:hunter2/x@127.0.0.1:6379/0", "redsi://:hunter2@127.0.0.1"])
def test_a_malformed_address_is_named_without_its_password(tmp_path, url):
    with pytest.raises(VlmfarmError, match="VLMFARM_BROKER_URL") as raised:
        Broker(Settings(data_dir=tmp_path, broker_url=url))
    assert "hunter2" not in str(raised.value)


class TlsValkey(Valkey):
    """Its certificate is self-signed, and names 127.0.0.1 alone."""

    def command(self):
        self.certificate, key, self.tls_port = self.folder / "certificate", self.folder / "key", free_port()
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([*request.split(), "-keyout", key, "-out", self.certificate], check=True, capture_output=True)
        files = ["--tls-cert-file", self.certificate, "--tls-key-file", key]
        return [*super().command(), "--tls-port", str(self.tls_port), "--tls-auth-clients", "no", *files]


def test_a_broker_behind_tls_must_have_a_trusted_certificate_for_its_name(tmp_path, valkey):
    def check(host, query=""):
        Broker(Settings(data_dir=tmp_path, broker_url=f"rediss://{host}:{server.tls_port}/0{query}")).check()

    with TlsValkey(valkey.program) as server:
        trusted = f"?ssl_ca_certs={server.certificate}"
        check("127.0.0.1", trusted)
        check("127.0.0.1", "?ssl_cert_reqs=none")
        for host, query in (("127.0.0.1", ""), ("localhost", trusted)):
            with pytest.raises(VlmfarmError, match="CERTIFICATE_VERIFY_FAILED"):
                check(host, query)
