"""Reads the right answers out of a row, if it has any."""

import ast
import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, takewhile
from typing import Any

from vlmfarm_engine.samples.columns import LABEL_COLUMNS, Row, is_blank
from vlmfarm_engine.samples.turns import said, speaker

Labels = tuple[str, ...]


def read_labels(row: Row) -> Labels:
    """From the first label column that is filled, or else from the conversation. `read_turn` has checked its form."""
    column = next((name for name in LABEL_COLUMNS if not is_blank(row.cells.get(name))), None)
    if column is None:
        found = _reply(row.cells.get("conversations") or row.cells.get("messages"))
    elif column == "answers":
        found = list(_alternatives(row.cells[column]))
    else:
        found = [row.cells[column]]
    texts = (_text(label) for label in found if not is_blank(label) and not isinstance(label, bytes))
    return tuple(dict.fromkeys(texts))


def _reply(turns: Any) -> list[str]:
    """The assistant's last word on the first question, since that is the question which the model is asked."""
    if not isinstance(turns, list):
        return []
    later = list(dropwhile(lambda turn: speaker(turn) != "user", turns))[1:]
    exchange = takewhile(lambda turn: speaker(turn) != "user", later)
    replies = [said(turn) for turn in exchange if speaker(turn) == "assistant"]
    if replies and isinstance(replies[-1], list):
        return ["".join(str((part.get("text") or "") if isinstance(part, dict) else part) for part in replies[-1])]
    return replies[-1:]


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
