"""A real MLflow server, and a webhook receiver that checks signatures with the `standardwebhooks` package."""

import base64
import os
import signal
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from standardwebhooks import Webhook

from tests.support.services import Server, wait_until


class Mlflow(Server):
    def __init__(self, program):
        super().__init__(program)
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"{self.url}/api/2.0/mlflow/", timeout=120, trust_env=False)
        variables = {
            "PATH": f"{program.parent}:{os.environ['PATH']}",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            # By default it sends webhooks only over HTTPS, to public addresses, and a minute after they are made.
            "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http",
            "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
            "MLFLOW_WEBHOOK_CACHE_TTL": "0",
            "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": base64.urlsafe_b64encode(os.urandom(32)).decode(),
        }
        self.account = {"env": os.environ | variables, "process_group": 0}

    def command(self):
        address = ("--host", "127.0.0.1", "--port", str(self.port))
        return [self.program, "server", *address, "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]

    def ping(self):
        self.call("GET", "registered-models/search")

    def stop(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # the server proper is its child
        super().stop()

    def call(self, method, path, **fields):
        answer = self.http.request(method, path, **{"params" if method == "GET" else "json": fields})
        assert answer.is_success, answer.text
        return answer.json()

    def versions(self, name):
        """Oldest first, each with its tags as a dict."""
        found = self.call("GET", "model-versions/search", order_by="version_number").get("model_versions", [])
        return [v | {"tags": {t["key"]: t["value"] for t in v.get("tags", [])}} for v in found if v["name"] == name]

    @contextmanager
    def calling(self, farm, secret):
        events = [{"entity": "MODEL_VERSION", "action": "CREATED"}]
        hook = self.call("POST", "webhooks", name="farm", url=f"{farm.url}/hooks/mlflow", secret=secret, events=events)
        try:
            yield
        finally:
            self.call("DELETE", f"webhooks/{hook['webhook']['webhook_id']}")

    def register(self, name, source, **fields):
        self.http.post("registered-models/create", json={"name": name})
        return self.call("POST", "model-versions/create", name=name, source=source, **fields)["model_version"]


class _Loopback(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Receiver(_Loopback):
    """`statuses` are its next answers; after those it says 204. `received` has (id, payload) for each good call."""

    def __init__(self):
        super().__init__()
        self.secret = "whsec_" + base64.b64encode(os.urandom(32)).decode()
        self.statuses, self.received = [], []

    def answer(self, request, body):
        self.received.append((request.headers["webhook-id"], Webhook(self.secret).verify(body, dict(request.headers))))
        return (self.statuses.pop(0) if self.statuses else 204), b""


class Gateway(_Loopback):
    """Stands before MLflow. It can be down, and calls `after_create` before it passes on that a version was made."""

    def __init__(self, mlflow):
        super().__init__()
        self.mlflow, self.is_down, self.after_create = mlflow, False, lambda: None

    def answer(self, request, body):
        if self.is_down:
            return 502, b"Bad Gateway"
        headers = {"content-type": "application/json"}
        answer = self.mlflow.http.request(
            request.command, self.mlflow.url + request.path, content=body, headers=headers
        )
        if request.path.endswith("model-versions/create"):
            self.after_create()
        return answer.status_code, answer.content


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, content = self.server.answer(self, self.rfile.read(int(self.headers.get("content-length", 0))))
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


def deliveries(farm, job_id, status="delivered"):
    """The job's deliveries, once all have that status."""

    def settled():
        found = farm.job(job_id)["deliveries"]
        return all(delivery["status"] == status for delivery in found) and found

    return wait_until(settled, f"deliveries that are {status}", interval=0.1)


def replay(farm, job_id, delivery):
    return farm.http.post(f"/jobs/{job_id}/deliveries/{delivery['id']}/replay").raise_for_status().json()
