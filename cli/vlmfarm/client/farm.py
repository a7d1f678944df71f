"""A farm, as a Python object."""

import itertools
import os
import time
import uuid
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pydantic import BaseModel

from vlmfarm.client.connection import Connection
from vlmfarm.client.download import Download, OnBytes
from vlmfarm.client.local_paths import resolve_local_paths
from vlmfarm.client.ranges import RangeReader
from vlmfarm.options import build_spec, merge, nest
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import (
    ENDED,
    LOG_CURSOR_HEADER,
    Artifact,
    FeedEntry,
    Job,
    JobEvent,
    Page,
    Placement,
    Status,
    StoredUpload,
    Worker,
)
from vlmfarm_core.manifest import MANIFEST_NAME, Manifest
from vlmfarm_core.settings import load_settings
from vlmfarm_core.spec import MODEL_FIELDS, JobSpec

_POLL_SECONDS = 0.5
_PAGE_SIZE = 1000
_UPLOAD_PATHS = {"ds_": "/datasets", "md_": "/checkpoints"}


class _Upload(BaseModel):
    id: str


class Client:
    """Every call raises `VlmfarmError` on failure, after trying for `patience` seconds to ride out an outage.

    `url` and `token` default to VLMFARM_URL and VLMFARM_TOKEN. Wherever a job is named, its id will do.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, patience: float = 120) -> None:
        settings = load_settings(url=url, token=token)
        self._connection = Connection(settings.url, settings.token, patience)
        self.url = self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        model: str | PathLike[str],
        *,
        idempotency_key: str | None = None,
        upload: bool = True,
        upload_model: bool | OnBytes = False,
        **options: Any,
    ) -> Job:
        """Queues one job, however often the request has to be repeated.

        `options` are the flags of `vlmfarm submit` with underscores, or the sections of POST /jobs. A sample set on
        this machine is uploaded; with `upload=False` the farm is given its path. With `upload_model`, a model,
        adapter, processor or tokenizer on this machine is uploaded too. It may be a function that hears the progress.
        """
        return self._submit({}, {**options, "model": model}, idempotency_key, upload, upload_model)

    def rerun(
        self,
        job: Job | str,
        model: str | PathLike[str] | None = None,
        *,
        idempotency_key: str | None = None,
        upload: bool = True,
        upload_model: bool | OnBytes = False,
        **options: Any,
    ) -> Job:
        """Queues a new job with an old one's request, on the weights that its model has now or on `model`.

        The other arguments are those of `submit`, and replace the old job's options.
        """
        request, changes = self.job(job).spec, {**options, "model": model}
        of_old_weights = ["revision"] if model else []
        of_old_weights += ["parent"] if any(changes.get(name) for name in ("model", "revision", "adapter")) else []
        kept = {name: value for name, value in request.items() if name not in of_old_weights}
        return self._submit(kept, changes, idempotency_key, upload, upload_model)

    def estimate(self, model: str | PathLike[str], *, upload: bool = True, **options: Any) -> Placement:
        """The memory, disk and time that `submit` would take, and whether a live worker has the room."""
        body = self._body({}, {**options, "model": model}, upload)
        return self._connection.call(Placement, "POST", "/jobs/estimate", json=body)

    def upload_dataset(self, path: str | PathLike[str]) -> str:
        """Uploads a folder, a table or an archive, and returns the id to give as `dataset`. A bad set is refused."""
        from vlmfarm.client.set_archive import open_as_archive

        with open_as_archive(Path(path).expanduser()) as (chunks, size):
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            request = {"params": {"name": os.fsencode(path).decode(errors="replace")[-1024:]}, "headers": headers}
            return self._connection.call(_Upload, "POST", "/datasets", content=chunks, timeout=900, **request).id

    def upload_model(self, path: str | PathLike[str], on_bytes: OnBytes = lambda done, total: None) -> str:
        """Uploads a checkpoint or an adapter, and returns the id to give as `model`. Call it again to resume."""
        from vlmfarm.client.model_upload import upload_model

        return upload_model(self._connection, Path(path).expanduser(), on_bytes)

    def job(self, job: Job | str) -> Job:
        return self._connection.call(Job, "GET", _path(job))

    def jobs(
        self,
        *,
        status: Status | None = None,
        model: str | None = None,
        name: str | None = None,
        submitted_by: str | None = None,
        team: str | None = None,
        search: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Newest first, fetched a page at a time. Their results leave the manifest out."""
        filters = {"status": status, "model": model, "name": name, "submitted_by": submitted_by, "team": team}
        size = min(limit or _PAGE_SIZE, _PAGE_SIZE)
        return itertools.islice(self._items(Job, "/jobs", **filters, search=search, limit=size), limit)

    def models(self, *, after: str | None = None, name: str | None = None) -> Iterator[FeedEntry]:
        """The feed of published models, oldest first. Give an entry's `cursor` as `after` for those after it."""
        return self._items(FeedEntry, "/models", after=after, name=name, limit=_PAGE_SIZE)

    def watch(self, job: Job | str, timeout: float | None = None) -> Iterator[Job]:
        """The job's state, again and again, until it has ended. Past `timeout` seconds it raises TimeoutError."""
        began = time.monotonic()
        while True:
            state = self.job(job)
            yield state
            if state.status in ENDED:
                return
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"Job {state.id} is still {state.status} after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job once it has ended: succeeded, failed or cancelled."""
        return next(state for state in self.watch(job, timeout) if state.status in ENDED)

    def events(self, job: Job | str, *, after: int = 0, follow: bool = False) -> Iterator[JobEvent]:
        """The events past the id `after`, each once. With `follow`, until the job has ended."""
        for _ in self.watch(job) if follow else [job]:
            for event in self._items(JobEvent, _path(job, "events"), after=after):
                after = event.id
                yield event

    def logs(self, job: Job | str, *, follow: bool = False) -> Iterator[str]:
        """The engine's output, in pieces. With `follow`, until the job has ended."""
        cursor: dict[str, str] = {}
        for _ in self.watch(job) if follow else [job]:
            while (response := self._connection.request("GET", _path(job, "logs"), params=cursor)).content:
                cursor = {"after": response.headers[LOG_CURSOR_HEADER]}
                yield response.text

    def cancel(self, job: Job | str) -> Job:
        return self._connection.call(Job, "POST", _path(job, "cancel"))

    def retry(self, job: Job | str) -> Job:
        """Queues a failed or cancelled job again, under the same id."""
        return self._connection.call(Job, "POST", _path(job, "retry"), headers={"Idempotency-Key": uuid.uuid4().hex})

    def release(self, job: Job | str) -> Job:
        """Publishes the result of a job that was sent with `hold`."""
        return self._connection.call(Job, "POST", _path(job, "release"))

    def delete(self, job: Job | str) -> None:
        """Removes the job and its bundle."""
        self._connection.delete(_path(job))

    def uploads(self) -> list[StoredUpload]:
        """The sample sets and checkpoints that this token may use, newest first."""
        found = (upload for path in _UPLOAD_PATHS.values() for upload in self._items(StoredUpload, path, limit=1000))
        return sorted(found, key=lambda upload: upload.created_at, reverse=True)

    def delete_upload(self, upload_id: str) -> None:
        if (path := _UPLOAD_PATHS.get(upload_id[:3])) is None:
            raise VlmfarmError(ErrorCode.NOT_FOUND, f"{upload_id!r} is not an upload's id.")
        self._connection.delete(f"{path}/{quote(upload_id, safe='')}")

    def workers(self) -> list[Worker]:
        return list(self._items(Worker, "/workers"))

    def artifacts(self, job: Job | str) -> list[Artifact]:
        return list(self._items(Artifact, _path(job, "artifacts")))

    def pull(
        self,
        job: Job | str,
        out_dir: str | PathLike[str],
        *,
        force: bool = False,
        connections: int = 8,
        on_bytes: OnBytes = lambda done, total: None,
    ) -> Manifest:
        """Puts the bundle's files directly in `out_dir`, once every checksum is right. Call it again to resume.

        It overwrites a file that is not this bundle's only with `force`.
        """
        state = self.job(job)
        if state.result is None:
            raise VlmfarmError(ErrorCode.CONFLICT, f"Job {state.id} has no bundle: its status is {state.status}.")
        folder = Path(out_dir).expanduser()
        Download(self.artifacts(job), folder, RangeReader(self._connection), connections).run(on_bytes, force)
        return Manifest.model_validate_json((folder / MANIFEST_NAME).read_bytes())

    def _submit(
        self, kept: dict[str, Any], options: dict[str, Any], key: str | None, upload: bool, upload_model: bool | OnBytes
    ) -> Job:
        key = key or uuid.uuid4().hex
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, "An idempotency key is ASCII, with no space at either end.")
        body = self._body(kept, options, upload)
        if upload_model:
            body = self._with_uploaded_models(body, upload_model if callable(upload_model) else lambda *_: None)
        return self._connection.call(Job, "POST", "/jobs", json=body, headers={"Idempotency-Key": key})

    def _body(self, kept: dict[str, Any], options: dict[str, Any], upload: bool) -> dict[str, Any]:
        """The paths in `kept` are the farm's, and those in `options` may be this machine's."""
        build_spec(JobSpec, merge(kept, given := nest(options)))  # refuse before any upload
        return merge(kept, resolve_local_paths(given, Path.cwd(), self.upload_dataset if upload else str))

    def _with_uploaded_models(self, body: dict[str, Any], on_bytes: OnBytes) -> dict[str, Any]:
        from vlmfarm.client.model_upload import local_base

        names = (body.get(field) or "" for field in MODEL_FIELDS)
        folders = {
            field: Path(name) for field, name in zip(MODEL_FIELDS, names, strict=True) if Path(name).is_absolute()
        }
        if not folders:
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"There is no model to upload: {body['model']} is no folder.")
        if own := folders.get("adapter") or folders.get("model"):  # An upload's id would be a poor name in a registry.
            body.setdefault("name", f"{own.name[:180]}-{body.get('quantization', {}).get('weight_format', 'int4')}")
        if "model" in folders and not body.get("adapter") and (base := local_base(folders["model"])):
            folders |= {"adapter": folders["model"], "model": base}
        return body | {field: self.upload_model(folder, on_bytes) for field, folder in folders.items()}

    def _items[Item: BaseModel](self, item: type[Item], path: str, **filters: str | int | None) -> Iterator[Item]:
        parameters = {name: value for name, value in filters.items() if value is not None}
        while True:
            page = self._connection.call(Page[item], "GET", path, params=parameters)  # type: ignore[valid-type]
            yield from page.items
            if page.next is None:
                return
            parameters["after"] = page.next


def _path(job: Job | str, *rest: str) -> str:
    job_id = job.id if isinstance(job, Job) else job.strip()
    if not job_id.strip(".") or "/" in job_id:
        raise VlmfarmError(ErrorCode.NOT_FOUND, f"{job_id!r} is not a job's id.")
    return "/".join(["/jobs", quote(job_id, safe=""), *rest])
