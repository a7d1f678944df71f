"""One attempt at a job: run the engine, publish what it made, and record how that went."""

import logging
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError
from tenacity import Retrying, retry_if_exception, wait_fixed

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_outage
from vlmfarm_core.manifest import BundleFile
from vlmfarm_core.progress import Failure, Notice, Progress, Resolved, Stage
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_services.chores import repeat
from vlmfarm_services.estimate import time_factors
from vlmfarm_services.services import Services
from vlmfarm_storage.layout import UPLOADS, bundle_prefix, progress_prefix
from vlmfarm_storage.objects.folder import disk_errors
from vlmfarm_storage.records import attempts, sweeps, views
from vlmfarm_storage.records.attempts import Lease
from vlmfarm_storage.records.leases import LeaseLostError
from vlmfarm_storage.tables import ResultRow
from vlmfarm_workers.engine_process import EngineProcess
from vlmfarm_workers.heartbeat import Heartbeat
from vlmfarm_workers.machine import Machine
from vlmfarm_workers.publishing import damaged_files, restore_files, upload_bundle
from vlmfarm_workers.slots import Slot
from vlmfarm_workers.stalls import StallWatch

log = logging.getLogger(__name__)
_NEARLY_FULL = 1024 * 1024


class DrainedError(Exception):
    """The worker is shutting down."""


def compression_spec(job_spec: dict[str, object]) -> CompressionSpec:
    fields = {name: value for name, value in job_spec.items() if name in CompressionSpec.model_fields}
    try:
        return CompressionSpec.model_validate(fields)
    except ValidationError as error:
        message = f"This worker's version of vlmfarm cannot take the job: {error}"
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message) from error


class Attempt:
    def __init__(
        self, services: Services, lease: Lease, slot: Slot, folder: Path, worker_memory: int, cache_limit: int
    ) -> None:
        self.lease = lease
        self._services = services
        self._database, self._store, self._settings = services.database, services.store, services.settings
        self._slot = slot
        self._folder = folder
        self._worker_memory = worker_memory
        self._cache_limit = cache_limit
        self._heartbeat = Heartbeat(services, lease, self.interrupt)
        self._engine: EngineProcess | None = None
        self._interruption: Exception | None = None
        self._fingerprint: str | None = None
        self._damaged: tuple[ResultRow, list[BundleFile]] | None = None
        self._tags = {"job_id": lease.job_id, "attempt": lease.attempt}

    def run(self) -> bool:
        """False if the job was taken from this worker."""
        try:
            with self._heartbeat:
                self._run_and_record()
        except LeaseLostError:
            log.info("stopped: the job is no longer this worker's", extra=self._tags)
            self._until_recorded(lambda: attempts.disown(self._database, self.lease))
            return False
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return True

    def memory(self) -> int:
        return self._engine.memory() if self._engine else 0

    def interrupt(self, reason: Exception) -> None:
        """From any thread."""
        self._interruption = reason
        if engine := self._engine:
            engine.kill()

    def _run_and_record(self) -> None:
        try:
            if self._run_engine():
                self._publish()
        except DrainedError:
            self._record(lambda: attempts.hand_back(self._database, self.lease))
        except VlmfarmError as error:
            self._record_failure(error)
        except LeaseLostError:
            raise
        except Exception as error:
            log.exception("The worker failed.", extra=self._tags)
            self._record_failure(VlmfarmError(ErrorCode.INTERNAL, f"The worker failed: {error!r}"))

    def _run_engine(self) -> bool:
        """Whether there is a new bundle. There is none if the job has ended by sharing an earlier one."""
        command = [*self._settings.engine_command, str(self._write_request())]
        oom_kills = Machine().oom_kills()
        failure = None
        with (
            EngineProcess(command, self._slot.share, self._heartbeat.add_log) as self._engine,
            self._watching(self._engine) as watch,
        ):
            self._proceed()
            for event in self._engine.events():
                watch.heard_progress()
                if isinstance(event, Failure):
                    failure = VlmfarmError(event.code, event.message, event.wait_seconds)
                elif not isinstance(event, Resolved):
                    self._heartbeat.add_event(event)
                elif self._share_earlier_result(event.fingerprint):
                    return False
            status = self._engine.wait()
        self._proceed()
        if status == 0:
            return True
        vague = failure is None or failure.code in (
            ErrorCode.INTERNAL,
            ErrorCode.EXPORT_FAILED,
            ErrorCode.ENGINE_CRASHED,
        )
        if vague and Machine().oom_kills() > oom_kills:
            memory = f"{self._worker_memory / 1e9:.1f} GB"
            raise VlmfarmError(ErrorCode.OUT_OF_MEMORY, f"The kernel killed the engine for memory, with {memory}.")
        if vague and shutil.disk_usage(self._folder).free < _NEARLY_FULL:
            raise VlmfarmError(ErrorCode.DISK_FULL, f"The disk that holds {self._folder.parent} is full.")
        raise failure or _crash(status, self._engine.last_log_line)

    @contextmanager
    def _watching(self, engine: EngineProcess) -> Iterator[StallWatch]:
        watch = StallWatch(engine.activity, self._settings.stall_seconds, self.lease.expected_seconds)
        done = threading.Event()

        def look() -> None:
            if stall := watch.look():
                self.interrupt(stall)

        repeat(look, watch.interval, done)
        try:
            yield watch
        finally:
            done.set()

    def _write_request(self) -> Path:
        request = EngineRequest(
            spec=compression_spec(self.lease.spec),
            out_dir=self._folder / "bundle",
            scratch_dir=self._folder / "scratch",
            cache_dir=self._settings.cache_dir,
            cache_limit=self._cache_limit,
            job_id=self.lease.job_id,
            progress_url=self._services.place(progress_prefix(self.lease.job_id)),
            uploads_url=self._services.place(UPLOADS),
            source_roots=self._services.of_team(self.lease.team).source_roots,
            time_factors=self._time_factors(),
        )
        path = self._folder / "request.json"
        with disk_errors(self._folder):
            request.scratch_dir.mkdir(parents=True)
            path.write_text(request.model_dump_json(exclude_unset=True), encoding="utf-8")
        return path

    def _time_factors(self) -> dict[Stage, float]:
        """They only shape the progress bar, so an outage of the database does not cost the job an attempt."""
        with suppress(VlmfarmError):
            return time_factors(self._database)
        return {}

    def _share_earlier_result(self, fingerprint: str) -> bool:
        self._fingerprint = fingerprint
        try:
            if (result := views.latest_result(self._database, fingerprint, self.lease.team)) is None:
                return False
            if damaged := damaged_files(self._store, result.prefix, result.manifest, self._proceed):
                self._damaged = result, damaged
                return False
            self._heartbeat.beat()
            return attempts.share(self._database, self.lease, result.id)
        except VlmfarmError as error:
            log.warning("Cannot look for an earlier result: %s", error, extra=self._tags)
            return False

    def _publish(self) -> None:
        self._heartbeat.add_event(Progress(stage="publish", progress=0.99, message="Uploading the bundle"))
        prefix = bundle_prefix(self.lease.job_id, self.lease.attempt)
        patience = self._settings.lease_seconds
        manifest = upload_bundle(self._folder / "bundle", self._store, prefix, patience, self._proceed)
        if self._damaged:
            self._mend(*self._damaged)
        uri = self._store.uri(prefix)
        self._record(lambda: attempts.publish(self._database, self.lease, manifest, uri, self._fingerprint))

    def _mend(self, result: ResultRow, damaged: list[BundleFile]) -> None:
        """The earlier result's jobs and feed entries still point at its files."""
        try:
            lost = restore_files(self._store, result.prefix, result.manifest, damaged, self._folder / "bundle")
            sweeps.schedule_if_deleted(self._database, result)
        except VlmfarmError as error:
            log.warning("Cannot mend an earlier result: %s", error, extra=self._tags)
            lost = damaged
        outcome = f"These stay damaged: {', '.join(file.path for file in lost)}." if lost else "It is whole again."
        message = f"The stored bundle of job {result.id} was damaged, so this job has made its own. {outcome}"
        self._heartbeat.add_event(Notice(message=message))

    def _record_failure(self, error: VlmfarmError) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # first, since an embedded database shares a full disk
        # More room is a whole worker like this one for a job that had a part of it, and else a larger worker.
        more_memory = self._worker_memory
        if not self._slot.had_company:
            more_memory += self._worker_memory // 4
        self._record(lambda: attempts.fail(self._database, self._settings, self.lease, error, more_memory))

    def _record(self, change: Callable[[], None]) -> None:
        self._until_recorded(self._heartbeat.beat)
        self._until_recorded(change)

    def _until_recorded(self, change: Callable[[], None]) -> None:
        """Hours of work are not given up because the database is away."""
        Retrying(
            retry=retry_if_exception(is_outage),
            stop=lambda tries: isinstance(self._interruption, DrainedError) and tries.attempt_number > 3,
            wait=wait_fixed(0.5),
            reraise=True,
        )(change)

    def _proceed(self) -> None:
        if self._interruption:
            raise self._interruption


def _crash(status: int, last_log_line: str) -> VlmfarmError:
    how = f"ended with status {status}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-status).name}"
    log_tail = f' Its log ends: "{last_log_line}"' if last_log_line and status > 0 else ""
    return VlmfarmError(ErrorCode.ENGINE_CRASHED, f"The engine {how}.{log_tail}")
