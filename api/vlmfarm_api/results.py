"""The results of one model, side by side."""

from fastapi import APIRouter

from vlmfarm_api.access import Farm
from vlmfarm_api.parameters import Limit, Text
from vlmfarm_core.jobs import Page, ResultSummary
from vlmfarm_storage.records import results

router = APIRouter(prefix="/results", tags=["jobs"])


@router.get("")
def list_results(farm: Farm, model: Text, after: Text = None, limit: Limit = 50) -> Page[ResultSummary]:
    """A model's bundles, newest first."""
    return results.list_results(farm.database, model or "", after, limit)


@router.get("/models")
def list_models_with_results(farm: Farm) -> Page[str]:
    """Every `model` of a job that has succeeded, newest first."""
    return Page[str](items=results.models_with_results(farm.database))
