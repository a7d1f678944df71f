"""A table's row, and the columns that we read from it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError

PICTURE_COLUMNS = ("file_name", "file_names", "filename", "image", "images")
QUESTION_COLUMNS = ("question", "prompt", "text", "conversations", "messages")
LABEL_COLUMNS = ("answers", "answer", "output")
PICTURE_HINT = "a column named file_name or image"
QUESTION_HINT = "a column named question, prompt, text, conversations or messages"


@dataclass(frozen=True)
class Row:
    place: str
    """For messages, such as `metadata.csv, row 3`."""
    cells: dict[str, Any]


def refusal(place: str, fault: str) -> VlmfarmError:
    return VlmfarmError(ErrorCode.INVALID_DATASET, f"{place}: {fault}.")


def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.replace("\ufeff", "").strip().lower())


def is_known(header: str) -> bool:
    return column_name(header) in PICTURE_COLUMNS + QUESTION_COLUMNS + LABEL_COLUMNS


def make_row(place: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    cells = {}
    for header, value in pairs:
        name = column_name(header)
        if name in cells and is_known(name):
            raise refusal(place, f"the table is ambiguous, because it has the column {name} twice")
        cells[name] = value
    return Row(place, cells)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
