"""Webhooks that registries send us. Their signature stands in for a token."""

import logging
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, JsonValue, ValidationError
from standardwebhooks import Webhook, WebhookVerificationError

from vlmfarm_api.access import Caller, WholeFarm
from vlmfarm_api.json_route import JsonRoute
from vlmfarm_api.slow_work import in_own_thread
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Job
from vlmfarm_services.registries.mlflow_rules import ModelVersion, idempotency_key, job_for
from vlmfarm_services.services import Services
from vlmfarm_storage.layout import BUNDLES
from vlmfarm_storage.records import jobs
from vlmfarm_storage.sources import check_spec

log = logging.getLogger(__name__)
router = APIRouter(prefix="/hooks", tags=["registries"], route_class=JsonRoute)
# No token can have this name, so none shares these idempotency keys.
_SENDER = "registry:mlflow"


class _Event(BaseModel):
    entity: str
    action: str
    timestamp: JsonValue = None
    data: dict[str, JsonValue]


async def _signed_body(request: Request, farm: WholeFarm) -> bytes:
    if not (secret := farm.settings.mlflow_webhook_secret):
        raise VlmfarmError(ErrorCode.NOT_FOUND, "MLflow's webhook is off: VLMFARM_MLFLOW_WEBHOOK_SECRET is not set.")
    body = await request.body()
    # MLflow signs as Standard Webhooks do, under other header names.
    names = {"webhook-id": "delivery-id", "webhook-timestamp": "timestamp", "webhook-signature": "signature"}
    headers = {standard: request.headers.get(f"x-mlflow-{own}", "") for standard, own in names.items()}
    try:
        Webhook(secret.encode()).verify(body, headers, json_parse=False)
    except WebhookVerificationError as error:
        rule = (
            "X-MLflow-Signature must match VLMFARM_MLFLOW_WEBHOOK_SECRET, and X-MLflow-Timestamp be within 300 s of now"
        )
        raise VlmfarmError(ErrorCode.UNAUTHORIZED, f"{error}. {rule}.") from None
    return body


@router.post("/mlflow", status_code=202, response_model=Job, responses={204: {"description": "It calls for no job."}})
async def receive_mlflow_event(body: Annotated[bytes, Depends(_signed_body)], farm: WholeFarm) -> Job | Response:
    """Makes one job of a `model_version.created` event that a rule matches, however often it is sent."""
    try:
        job = await in_own_thread("submission", Caller(_SENDER, "submit"), partial(_submit, body, farm))
    except VlmfarmError as error:
        log.warning("MLflow's webhook made no job: %s", error)  # MLflow shows our answer to nobody
        raise
    return job or Response(status_code=204)


def _submit(body: bytes, farm: Services) -> Job | None:
    version, event_time = _new_version(body)
    if version is None or (wanted := job_for(version, farm.settings, farm.store.uri(BUNDLES))) is None:
        return None
    spec, farm = wanted[0], farm.of_team(wanted[1])
    check_spec(spec, farm.source_roots)
    return jobs.submit(farm.database, farm.settings, spec, _SENDER, idempotency_key(version, event_time, farm.settings))


def _new_version(body: bytes) -> tuple[ModelVersion | None, str]:
    """With the time of the event, which MLflow's retries repeat."""
    try:
        event = _Event.model_validate_json(body)
        is_new_version = (event.entity, event.action) == ("model_version", "created")
        return ModelVersion.model_validate(event.data) if is_new_version else None, str(event.timestamp)
    except ValidationError as error:
        fault = error.errors()[0]
        message = f"The body is not an MLflow event: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message) from error
