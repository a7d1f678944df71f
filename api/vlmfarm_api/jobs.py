"""Submitting, reading and steering jobs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from vlmfarm_api.access import Farm, Submitter
from vlmfarm_api.json_route import JsonRoute
from vlmfarm_api.parameters import Limit, Text
from vlmfarm_api.slow_work import in_own_thread, run_for_client, sweep_soon
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Job, JobPage, Placement, Status
from vlmfarm_core.registries import Delivery
from vlmfarm_core.spec import JobSpec
from vlmfarm_services.estimate import place_job
from vlmfarm_storage.records import deliveries, jobs, uploads, views
from vlmfarm_storage.sources import check_spec

router = APIRouter(prefix="/jobs", tags=["jobs"], route_class=JsonRoute)
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=255)]


def _require_own(job_id: str, farm: Farm, caller: Submitter) -> None:
    with farm.database.read() as session:
        if views.find_job(session, job_id).submitted_by != caller.name and caller.scope != "admin":
            raise VlmfarmError(ErrorCode.FORBIDDEN, "Steering a job that another token sent needs the scope admin.")


_OWN_JOB = [Depends(_require_own)]


@router.post("", status_code=202)
async def submit_job(
    spec: JobSpec,
    farm: Farm,
    caller: Submitter,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queues a job. The same `Idempotency-Key` again replays the first answer, or gives 422 for another body."""

    def submit() -> Job:
        check_spec(spec, farm.source_roots)
        return jobs.submit(farm.database, farm.settings, spec, caller.name, idempotency_key, caller.sees_uploads_of)

    job = await in_own_thread("submission", caller, submit)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.post("/estimate")
async def estimate(spec: JobSpec, farm: Farm, caller: Submitter, request: Request) -> Placement:
    """What the job would need, and whether a live worker has that. Reads the model's config and runs nothing."""

    def place() -> Placement:
        check_spec(spec, farm.source_roots)
        with farm.database.write() as session:
            uploads.use(session, spec.model_dump(), caller.sees_uploads_of)
        return place_job(spec, farm)

    return await run_for_client(request, "estimate", caller, place)


@router.get("")
def list_jobs(
    farm: Farm,
    after: Text = None,
    before: Text = None,
    limit: Limit = 50,
    status: Status | None = None,
    model: Text = None,
    name: Text = None,
    submitted_by: Text = None,
    team: Text = None,
    search: Text = None,
) -> JobPage:
    """Newest first, without manifests. `search` is part of a name or a model, or a whole id."""
    filters = {"status": status, "model": model, "name": name, "submitted_by": submitted_by, "team": team}
    return views.list_jobs(farm.database, after, limit, before, search, **filters)


@router.get("/{job_id}")
def get_job(job_id: str, farm: Farm) -> Job:
    return views.get_job(farm.database, job_id)


@router.post("/{job_id}/cancel", dependencies=_OWN_JOB)
def cancel_job(job_id: str, farm: Farm, caller: Submitter) -> Job:
    """Ends the job at once. 409 if it has succeeded or failed."""
    return jobs.cancel(farm.database, job_id, caller.name)


@router.post("/{job_id}/retry", status_code=202, dependencies=_OWN_JOB)
def retry_job(job_id: str, farm: Farm, response: Response, idempotency_key: IdempotencyKey = None) -> Job:
    """Queues a failed or cancelled job again, under the same id. The same `Idempotency-Key` replays the answer."""
    job = jobs.retry(farm.database, farm.settings, job_id, idempotency_key)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.post("/{job_id}/release")
def release_job(job_id: str, farm: Farm, caller: Submitter) -> Job:
    """Publishes a held result in the feed and the registries. 409 unless the job has succeeded."""
    if not caller.team:  # A team's tests may have a token of their own.
        _require_own(job_id, farm, caller)
    return jobs.release(farm.database, job_id, caller.name)


@router.post("/{job_id}/deliveries/{delivery_id}/replay", status_code=202, dependencies=_OWN_JOB)
def replay_delivery(job_id: str, delivery_id: str, farm: Farm) -> Delivery:
    """Sends a webhook again under the same id, or makes sure again that MLflow has the version."""
    return deliveries.replay(farm.database, job_id, delivery_id)


@router.delete("/{job_id}", status_code=204, dependencies=_OWN_JOB)
async def delete_job(job_id: str, farm: Farm, caller: Submitter) -> None:
    """Removes a job that has ended, and its bundle unless another job shares it."""
    await run_in_threadpool(jobs.delete, farm.database, job_id)
    await sweep_soon(farm, caller, job_id)
