"""The feed of published models, for registries that poll."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from vlmfarm_api.access import Farm
from vlmfarm_api.artifacts import artifacts_of
from vlmfarm_api.parameters import Limit, Text
from vlmfarm_core.jobs import FeedEntry, Page
from vlmfarm_storage.records import models

router = APIRouter(prefix="/models", tags=["registries"])


class Feed(Page[FeedEntry]):
    cursor: str = Field(description="Keep it, and give it as `after` at the next poll. It is never null.")


@router.get("")
def list_models(
    farm: Farm,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    limit: Limit = 50,
    name: Text = None,
) -> Feed:
    """Oldest first. No entry ever appears before a cursor that has been given out."""
    rows = models.read_feed(farm.database, after, limit + 1, name)
    entries = [
        FeedEntry(
            **dict(models.published_model(row, result)),
            cursor=str(row.position),
            files=artifacts_of(result, job_id, farm.store),
        )
        for row, result, job_id in rows[:limit]
    ]
    cursor = entries[-1].cursor if entries else str(after)
    return Feed(items=entries, next=cursor if len(rows) > limit else None, cursor=cursor)
