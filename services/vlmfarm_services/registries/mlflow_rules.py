"""Works out the job that a new MLflow model version asks for."""

import hashlib
from contextlib import closing, suppress
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pydantic import BaseModel, Field, ValidationError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import JobSpec
from vlmfarm_services.registries.mlflow_api import MlflowApi
from vlmfarm_services.registries.mlflow_push import RESULT_TAG
from vlmfarm_services.registries.target import DeliveryError


class ModelVersion(BaseModel):
    name: str = Field(min_length=1)
    version: str = Field(pattern=r"^[0-9]+$")
    source: str
    run_id: str | None = None
    tags: dict[str, str] = {}

    @property
    def address(self) -> str:
        return f"models:/{self.name}/{self.version}"


def job_for(version: ModelVersion, settings: Settings, bundles_uri: str) -> tuple[JobSpec, str] | None:
    """With its team, by the first rule that matches. None if none does, or if the version is a result of ours."""
    rule = next((rule for rule in settings.mlflow_rules if rule.matches(version.name)), None)
    if rule is None or RESULT_TAG in version.tags:
        return None
    source = _location(version, settings)
    if source.startswith(_without_scheme(bundles_uri)):  # someone has registered a bundle by hand
        return None
    try:
        spec = rule.spec(version.address, name=version.name, version=version.version, source=source.rstrip("/"))
    except ValidationError as error:
        fault = error.errors()[0]
        message = f"{version.address} makes no valid job: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message) from error
    return spec, rule.team or ""


def idempotency_key(version: ModelVersion, event_time: str, settings: Settings) -> str:
    """A model that is deleted and made again counts from version 1 again, so its address is not enough.

    The event does not say when the version was made. If MLflow cannot either, the event's own time stands in.
    """
    made = event_time
    if settings.mlflow_url:
        with suppress(DeliveryError), closing(MlflowApi(settings)) as api:
            found = api.call("GET", "model-versions/get", name=version.name, version=version.version)
            made = found["model_version"]["creation_timestamp"]
    return hashlib.sha256(repr((version.address, version.source, version.run_id, made)).encode()).hexdigest()


def _location(version: ModelVersion, settings: Settings) -> str:
    source = version.source
    if source.startswith(("models:", "runs:")):
        source = _ask_mlflow(version, settings)
    if source.startswith("mlflow-artifacts:"):
        if not settings.mlflow_artifacts_destination:
            remedy = "Set VLMFARM_MLFLOW_ARTIFACTS_DESTINATION to the server's --artifacts-destination."
            raise VlmfarmError(ErrorCode.SOURCE_NOT_ALLOWED, f"{source} is served by MLflow itself. {remedy}")
        source = settings.mlflow_artifacts_destination.rstrip("/") + urlsplit(source).path
    return _without_scheme(source)


def _ask_mlflow(version: ModelVersion, settings: Settings) -> str:
    try:
        with closing(MlflowApi(settings)) as api:
            found = api.call("GET", "model-versions/get-download-uri", name=version.name, version=version.version)
            source: str = found["artifact_uri"]
            if not source.startswith("runs:"):
                return source
            run_id, _, path = source.removeprefix("runs:").lstrip("/").partition("/")
            return f"{api.call('GET', 'runs/get', run_id=run_id)['run']['info']['artifact_uri']}/{path}"
    except DeliveryError as error:
        raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot locate {version.address}. {error}") from error


def _without_scheme(source: str) -> str:
    return url2pathname(urlsplit(source).path) if source.startswith("file:") else source.removeprefix("hf://")
