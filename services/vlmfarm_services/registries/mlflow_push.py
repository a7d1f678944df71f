"""Registers each published model as exactly one version in MLflow."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from vlmfarm_core.registries import Announcement, PublishedModel
from vlmfarm_core.settings import Settings
from vlmfarm_services.registries.mlflow_api import MlflowApi, MlflowError
from vlmfarm_services.registries.target import DeliveryError
from vlmfarm_storage.records.deliveries import Claim

RESULT_TAG = "vlmfarm.result"
_TEAM_TAG = "vlmfarm.team"
_TIME_TAG = "vlmfarm.published_at"


class MlflowRegistry:
    """MLflow makes a new version whenever it is asked, so we first look for one that has the result's tag."""

    def __init__(self, settings: Settings) -> None:
        self._api = MlflowApi(settings)
        self._alias = settings.mlflow_alias

    def deliver(self, claim: Claim, still_claimed: Callable[[], bool]) -> str:
        model = Announcement.model_validate_json(claim.body).data.result
        assert model is not None
        name = re.sub(r"[/:]", "-", model.name)  # a models:/ address could not hold these
        if not (versions := self._versions(name, model)):
            self._create_model(name, model.team)
            if not still_claimed():
                raise DeliveryError("Another process has taken the delivery over.")
            made = self._api.call("POST", "model-versions/create", name=name, source=_source(model), tags=_tags(model))
            versions = sorted({*self._versions(name, model), int(made["model_version"]["version"])})
        version, *twins = map(str, versions)
        for twin in twins:  # an earlier try's request reached the server late
            self._api.call("DELETE", "model-versions/delete", name=name, version=twin)
        if (alias := self._alias) and not self._names_later_model(name, alias, model):
            self._api.call("POST", "registered-models/alias", name=name, alias=alias, version=version)
        return f"models:/{name}/{version}"

    def _versions(self, name: str, model: PublishedModel) -> list[int]:
        # The name is the user's text, so it stays out of the filter.
        query = f"tags.`{RESULT_TAG}` = '{model.result_id}'"
        found = self._api.call("GET", "model-versions/search", filter=query).get("model_versions", [])
        return sorted(int(version["version"]) for version in found if version["name"] == name)

    def _create_model(self, name: str, team: str | None) -> None:
        """One that exists must be the team's own: anyone's model may happen to be named like a team's."""
        try:
            tags = [{"key": _TEAM_TAG, "value": team}] if team else []
            self._api.call("POST", "registered-models/create", name=name, tags=tags)
        except MlflowError as error:
            if error.code != "RESOURCE_ALREADY_EXISTS":
                raise
            tags = self._api.call("GET", "registered-models/get", name=name)["registered_model"].get("tags", [])
            if next((tag["value"] for tag in tags if tag["key"] == _TEAM_TAG), None) != team:
                message = f"MLflow's model {name} is not of this job's team, by its tag {_TEAM_TAG}."
                raise DeliveryError(message, final=True) from None

    def _names_later_model(self, name: str, alias: str, model: PublishedModel) -> bool:
        """So that a replay never moves the alias back."""
        aliases = self._api.call("GET", "registered-models/get", name=name)["registered_model"].get("aliases", [])
        if all(entry["alias"] != alias for entry in aliases):
            return False
        current = self._api.call("GET", "registered-models/alias", name=name, alias=alias)["model_version"]
        times = [tag["value"] for tag in current.get("tags", []) if tag["key"] == _TIME_TAG]
        return any(datetime.fromisoformat(time) > model.published_at for time in times)


def _source(model: PublishedModel) -> str:
    """MLflow takes neither a local folder nor our API's address, so a bundle in a folder gets a mere name."""
    return f"vlmfarm://results/{model.result_id}/" if model.uri.startswith("file:") else model.uri


def _tags(model: PublishedModel) -> list[dict[str, str]]:
    lineage = model.lineage
    tags: dict[str, Any] = {
        RESULT_TAG: model.result_id,
        _TIME_TAG: model.published_at.isoformat(),
        _TEAM_TAG: model.team,
        "vlmfarm.job": lineage.job_id,
        "vlmfarm.version": model.version,
        "vlmfarm.uri": model.uri,
        "vlmfarm.parent": lineage.parent,
        "vlmfarm.source": lineage.source.model,
        "vlmfarm.revision": lineage.source.revision,
        "vlmfarm.adapter": lineage.source.adapter and lineage.source.adapter.name,
        "vlmfarm.base": lineage.source.base and lineage.source.base.name,
        "vlmfarm.family": lineage.source.family,
        "vlmfarm.recipe": lineage.recipe.model_dump_json(),
        "vlmfarm.calibration": lineage.calibration and lineage.calibration.digest,
        "vlmfarm.verdict": model.quality.verdict,
        "vlmfarm.kl": model.quality.kl,
        "vlmfarm.top1": model.quality.top1,
        "vlmfarm.size": model.size,
    }
    return [{"key": key, "value": str(value)} for key, value in tags.items() if value is not None]
