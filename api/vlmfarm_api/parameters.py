"""Query parameters that several routes take."""

from typing import Annotated

from fastapi import Query

Text = Annotated[str | None, Query(max_length=1024, pattern=r"^[^\x00]*$")]
Limit = Annotated[int, Query(ge=1, le=1000)]
