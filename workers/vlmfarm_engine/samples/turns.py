"""Reads the user's turn out of a row, in whichever form it was written."""

import base64
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from vlmfarm_engine.samples.columns import (
    PICTURE_COLUMNS,
    PICTURE_HINT,
    QUESTION_COLUMNS,
    QUESTION_HINT,
    Row,
    is_blank,
    is_known,
    refusal,
)
from vlmfarm_engine.samples.pictures import PICTURE_SUFFIXES

_ANY_MARKER = re.compile(r"\n?<image>\n?")
_MARKER_WITH_NEWLINE = re.compile(r"\n?<image>\n|\n<image>$")


@dataclass(frozen=True)
class PictureCell:
    value: str | bytes
    """A path, or the picture's file itself."""


Turn = list[str | PictureCell]


def read_turn(row: Row) -> Turn:
    """Of a conversation only the first question counts: the model gives its own answers."""
    if row.cells.keys().isdisjoint(QUESTION_COLUMNS):
        raise refusal(row.place, f"it needs {QUESTION_HINT}, but has {', '.join(row.cells)}")
    if not (pictures := _pictures(row)):
        _refuse_unread_picture(row)
    column, value = _only(row, {name: row.cells.get(name) for name in QUESTION_COLUMNS})
    if column in ("conversations", "messages"):
        first, *later = _user_turns(row, value)
        if isinstance(first, list):
            return _tidy(_from_parts(row, first, later, pictures))
        if column == "conversations":
            return _tidy(_from_markers(row, _text(row, first), later, pictures))
        value = first
    return _tidy([*pictures, _text(row, value)])


def speaker(turn: dict[str, Any]) -> str:
    name = str(turn.get("from") or turn.get("role")).strip().lower()
    return {"human": "user", "gpt": "assistant"}.get(name, name)


def said(turn: dict[str, Any]) -> Any:
    return turn.get("value") or turn.get("content")


def _only(row: Row, cells: dict[str, Any]) -> tuple[str | None, Any]:
    filled = [(name, value) for name, value in cells.items() if not is_blank(value)]
    if any(value != filled[0][1] for _, value in filled):
        names = " and ".join(name for name, _ in filled)
        raise refusal(row.place, f"the table is ambiguous, because {names} differ. Keep one of these columns")
    return filled[0] if filled else (None, None)


def _pictures(row: Row) -> list[PictureCell]:
    columns = {}
    for name in PICTURE_COLUMNS:
        value = row.cells.get(name)
        values = value if isinstance(value, list) else [value]
        columns[name] = [_picture(row, item) for item in values if not is_blank(item)]
    # Beside an embedded picture, a file name is only a label.
    embedded = {name: cells for name, cells in columns.items() if any(isinstance(c.value, bytes) for c in cells)}
    return _only(row, embedded or columns)[1] or []


def _refuse_unread_picture(row: Row) -> None:
    """The row would pass for one of text alone."""
    for name, value in row.cells.items():
        if not is_known(name) and isinstance(value, str) and value.strip().lower().endswith(PICTURE_SUFFIXES):
            raise refusal(row.place, f"the picture {value!r:.200} belongs in {PICTURE_HINT}, not {name!r}")


def _picture(row: Row, value: Any) -> PictureCell:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except ValueError as error:
            raise refusal(row.place, "its data: picture is not valid base64") from error
    if not isinstance(value, str | bytes):
        raise refusal(row.place, f"a picture must be a file name or embedded bytes, not {value!r:.60}")
    return PictureCell(value)


def _user_turns(row: Row, turns: Any) -> list[Any]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise refusal(row.place, "a conversation must be a list of turns, each with from and value or role and content")
    asked = [turn for turn in turns if speaker(turn) == "user"]
    if not asked:
        raise refusal(row.place, "the conversation has no turn from the human or user")
    return list(map(said, asked))


def _from_markers(row: Row, text: str, later: list[Any], pictures: list[PictureCell]) -> Turn:
    for marker in (_ANY_MARKER, _MARKER_WITH_NEWLINE):
        pieces = marker.split(text)
        if len(pieces) - 1 + sum(len(marker.findall(str(turn))) for turn in later) == len(pictures):
            if len(pieces) == 1 and "<image>" in text:
                break
            turn: Turn = [pieces[0]]
            for picture, piece in zip(pictures, pieces[1:], strict=False):
                turn += [picture, piece]
            return turn
    if (marks := text.count("<image>")) > 0:
        raise refusal(row.place, f"it has {marks} <image> marker(s) but names {len(pictures)} picture(s)")
    return [*pictures, text]


def _from_parts(row: Row, parts: list[Any], later: list[Any], pictures: list[PictureCell]) -> Turn:
    turn: Turn = []
    waiting = list(pictures)
    for part in parts:
        kind = _kind(part)
        if kind == "text":
            turn.append(_text(row, part["text"] if isinstance(part, dict) else part))
        elif kind != "image":
            raise refusal(row.place, f"a message holds text and pictures, not {part!r:.60}")
        elif named := next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None):
            turn.append(_picture(row, named))
        elif waiting:
            turn.append(waiting.pop(0))
        else:
            raise refusal(row.place, "a message has a place for a picture, but the row names none for it")
    placed = any(_kind(part) == "image" for each in (parts, *later) if isinstance(each, list) for part in each)
    return turn if placed else [*pictures, *turn]


def _kind(part: Any) -> str | None:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if part.get("type") in ("image", "image_url", "input_image") or part.get("image"):
        return "image"
    return "text" if "text" in part and part.get("type") in (None, "text", "input_text") else None


def _text(row: Row, value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        raise refusal(row.place, f"a question must be text, not {value!r:.60}")
    text = "" if value is None else str(value)
    if re.search(r"[\ud800-\udfff]", text):
        raise refusal(row.place, "the question holds half of a Unicode character")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))


def _tidy(parts: Turn) -> Turn:
    """Joins neighbouring texts, and drops the space around the question as a whole."""
    turn: Turn = []
    for part in parts:
        if isinstance(part, str) and turn and isinstance(turn[-1], str):
            turn[-1] += part
        else:
            turn.append(part)
    texts = {index: part for index, part in enumerate(turn) if isinstance(part, str) and part.strip()}
    if texts:
        texts[min(texts)] = texts[min(texts)].lstrip()
        texts[max(texts)] = texts[max(texts)].rstrip()
    return [texts.get(index, part) for index, part in enumerate(turn) if index in texts or not isinstance(part, str)]
