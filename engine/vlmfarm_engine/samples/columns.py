"""A table's row, and the columns that we read from it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from vlmfarm_core.errors import ErrorCode, VlmfarmError, encodable

Role = Literal["system", "user", "assistant"]

PICTURE_COLUMNS = ("file_name", "file_names", "filename", "image", "images")
PLAIN_COLUMNS = ("question", "prompt", "text")
CHAT_COLUMNS = ("conversations", "messages")
# These count only in a row that has none of the above, where they cannot be mere notes.
INSTRUCTION_COLUMNS = ("instruction", "query")
REQUEST_COLUMNS = ("body", "request")
QUESTION_COLUMNS = (*PLAIN_COLUMNS, *CHAT_COLUMNS, *INSTRUCTION_COLUMNS, *REQUEST_COLUMNS, "conversation")
LABEL_COLUMNS = ("answers", "answer", "output")
REPLY_COLUMNS = ("response", "completion", "choices")
CONTEXT_COLUMNS = ("system", "history", "input", "instructions")
# HEIC is listed so that a phone's photos are refused by name rather than passed over.
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic")
PICTURE_HINT = "a column named file_name or image"
QUESTION_HINT = "a column named question, prompt, text, instruction, query, conversations or messages"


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
    return column_name(header) in PICTURE_COLUMNS + QUESTION_COLUMNS + LABEL_COLUMNS + REPLY_COLUMNS + CONTEXT_COLUMNS


def make_row(place: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    cells = {}
    for header, value in pairs:
        name = column_name(header)
        if name in cells and is_known(name):
            raise refusal(place, f"the table is ambiguous, because it has the column {name} twice")
        cells[name] = value
    return Row(encodable(place), cells)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def only_filled(row: Row, cells: dict[str, Any]) -> tuple[str | None, Any]:
    """The name and value of the cell that is not blank. Several may be, if they are equal."""
    filled = [(name, value) for name, value in cells.items() if not is_blank(value)]
    if any(value != filled[0][1] for _, value in filled):
        names = " and ".join(name for name, _ in filled)
        raise refusal(row.place, f"the table is ambiguous, because {names} differ. Keep one of these columns")
    return filled[0] if filled else (None, None)
