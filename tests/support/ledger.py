"""An API in this process, whose jobs a test ends by hand through the calls that a worker makes."""

import json
import tempfile
from pathlib import Path

from tests.support.api import api_client
from tests.support.quick_engine import write_bundle
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_services.registries.outbox import OutboxSender
from vlmfarm_storage.layout import bundle_prefix
from vlmfarm_storage.records import attempts, waiting
from vlmfarm_storage.records.tokens import create_token
from vlmfarm_workers.publishing import upload_bundle


class Ledger:
    def __init__(self, folder, **settings):
        self.http = api_client(folder, **{"retry_seconds": 0} | settings)
        self.services = self.http.services
        self.database, self.settings = self.services.database, self.services.settings

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.database.engine.dispose()

    def job(self, job_id):
        return self.http.get(f"/jobs/{job_id}").raise_for_status().json()

    def token(self, name, scope="submit", team=""):
        """Gives its header."""
        return {"Authorization": f"Bearer {create_token(self.database, name, scope, team)}"}

    def start(self, who=None, **fields):
        answer = self.http.post("/jobs", json={"model": "org/tiny"} | fields, headers=who)
        job_id = answer.raise_for_status().json()["id"]
        waiting.set_size(self.database, job_id, None)
        with self.database.write() as session:
            return attempts.claim(session, self.settings, job_id, "worker", 2**40)

    def publish(self, lease, **manifest_fields):
        prefix, store = bundle_prefix(lease.job_id, lease.attempt), self.services.store
        with tempfile.TemporaryDirectory() as folder:
            write_bundle(Path(folder), "org/tiny", 100)
            file = Path(folder, "manifest.json")
            file.write_text(json.dumps(json.loads(file.read_bytes()) | manifest_fields))
            manifest = upload_bundle(Path(folder), store, prefix, 1, lambda: None)
        attempts.publish(self.database, lease, manifest, store.uri(prefix), json.dumps(lease.spec))
        return lease.job_id

    def succeed(self, sharing=None, **fields):
        lease = self.start(**fields)
        if sharing is None:
            return self.publish(lease)
        assert attempts.share(self.database, lease, sharing)
        return lease.job_id

    def fail(self, **fields):
        lease = self.start(**fields)
        attempts.fail(self.database, self.settings, lease, VlmfarmError(ErrorCode.INVALID_MODEL, "It is cut off."), 0)
        return lease.job_id

    def deliver(self):
        outbox = OutboxSender(self.services)
        for target in self.settings.delivery_targets:
            outbox.deliver(target)
