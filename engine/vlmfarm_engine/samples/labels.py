"""Reads the right answers out of a row, if it has any."""

import ast
import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vlmfarm_engine.samples.columns import LABEL_COLUMNS, Row, is_blank
from vlmfarm_engine.samples.formats import logged_reply

Labels = tuple[str, ...]


def read_labels(row: Row, last_reply: str | None) -> Labels:
    """From the first label column that is filled, or else the logged reply, or else the assistant's last turn."""
    column = next((name for name in LABEL_COLUMNS if not is_blank(row.cells.get(name))), None)
    if column is None:
        reply = logged_reply(row)
        if isinstance(reply, list):
            reply = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in reply)
        found = [last_reply if is_blank(reply) else reply]
    elif column == "answers":
        found = list(_alternatives(row.cells[column]))
    else:
        found = [row.cells[column]]
    texts = (_text(label) for label in found if not is_blank(label) and not isinstance(label, bytes))
    return tuple(dict.fromkeys(texts))


def _alternatives(value: Any) -> Iterator[Any]:
    """A list, as it is or in a CSV cell; VQA's `[{"answer": ...}]`; SQuAD's `{"text": [...]}`."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _list_in(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]
    for item in value if isinstance(value, list) else [value]:
        yield item.get("answer", item) if isinstance(item, dict) else item


def _list_in(cell: str) -> Any:
    """pandas writes a list as Python does, and other tools as JSON."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def _text(label: Any) -> str:
    text = json.dumps(label, ensure_ascii=False, default=str) if isinstance(label, dict | list) else str(label)
    return unicodedata.normalize("NFC", "\n".join(text.strip().splitlines()))
