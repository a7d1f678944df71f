"""What must be true of a farm during and after the soak."""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx
from sqlalchemy import select

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.jobs import ENDED
from vlmfarm_storage.records.uploads import key_of
from vlmfarm_storage.tables import EventRow, JobRow, ModelRow, ResultRow, UploadRow
from vlmfarm_workers.publishing import damaged_files

_TRIES = 800


@dataclass
class Expected:
    team: str
    status: str | None = "succeeded"
    """None if it was deleted."""
    is_held: bool = False


def call(farm, method, path, **options):
    """Tries until the API gives a firm answer, as a client would."""
    for _ in range(_TRIES):
        with suppress(httpx.TransportError):
            if (answer := farm.http.request(method, path, **options)).status_code != 503:
                return answer
        time.sleep(0.3)
    raise TimeoutError("the API did not come back")


def read(farm, query):
    for _ in range(_TRIES):
        with suppress(VlmfarmError), farm.database.read() as session:
            return session.execute(query).all()
        time.sleep(0.3)
    raise TimeoutError("the database did not come back")


def watch_results(farm, store, stop):
    """The results that lacked a file soon after they became visible."""
    seen, half_visible = set(), []
    newest = select(ResultRow.prefix, ResultRow.manifest).order_by(ResultRow.id.desc()).limit(100)
    while not stop.wait(0.5):
        for prefix, manifest in (row for row in read(farm, newest) if row.prefix not in seen):
            with suppress(VlmfarmError):
                paths = {"manifest.json", *(file["path"] for file in json.loads(manifest)["files"])}
                is_whole = {found.key.removeprefix(f"{prefix}/") for found in store.list(prefix)} >= paths
                if not is_whole and read(farm, select(ResultRow.id).filter_by(prefix=prefix)):
                    half_visible.append(prefix)
                seen.add(prefix)
    return half_visible


def audit(farm, store, expected, tokens):
    statuses = dict(read(farm, select(JobRow.id, JobRow.status)))
    ends = Counter(job_id for (job_id,) in read(farm, select(EventRow.job_id).where(EventRow.kind.in_(ENDED))))
    files = farm.stored_files()
    manifests = Counter(key.split("/")[1].split("-")[0] for key in files if key.endswith("manifest.json"))
    in_feed = Counter(
        job_id for (job_id,) in read(farm, select(ModelRow.job_id).where(ModelRow.result_id.is_not(None)))
    )
    uploads = {key_of(upload) for (upload,) in read(farm, select(UploadRow.upload))}
    return {
        "lost or wrongly ended": [job_id for job_id, job in expected.items() if statuses.get(job_id) != job.status],
        "accepted twice": list(statuses.keys() - expected.keys()),
        "not ended exactly once": [job_id for job_id in statuses if ends[job_id] != 1],
        "not stored exactly once": [
            job_id for job_id, job in expected.items() if manifests[job_id] != (job.status == "succeeded")
        ],
        "not in the feed exactly once": [
            job_id
            for job_id, job in expected.items()
            if in_feed[job_id] != (job.status == "succeeded" and not job.is_held)
        ],
        "wrong checksums": [
            f"{prefix}/{file.path}"
            for prefix, manifest in read(farm, select(ResultRow.prefix, ResultRow.manifest))
            for file in damaged_files(store, prefix, manifest, lambda: None)
        ],
        "shown to the wrong team, or not shown": [
            job_id
            for team, token in tokens.items()
            for job_id in _listed(farm, token)
            ^ {one for one, job in expected.items() if job.team == team and job.status}
        ],
        "uploads left over": sorted(uploads | {key for key in files if key.startswith("datasets/")}),
        "left over": farm.disorder(),
    }


def _listed(farm, token):
    found, page = set(), {"next": ""}
    while page["next"] is not None:
        page = call(farm, "GET", "/jobs", params={"limit": 1000, "after": page["next"]}, headers=token).json()
        found |= {job["id"] for job in page["items"]}
    return found
