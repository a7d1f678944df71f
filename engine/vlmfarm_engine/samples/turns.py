"""Puts each of a row's pictures in its place in the conversation."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from vlmfarm_engine.samples.columns import (
    PICTURE_COLUMNS,
    PICTURE_HINT,
    PICTURE_SUFFIXES,
    Role,
    Row,
    is_blank,
    is_known,
    listed,
    only_filled,
    refusal,
)
from vlmfarm_engine.samples.formats import ParsedChat, as_json, read_chat

_ANY_MARKER = re.compile(r"\n?<image>\n?")
_MARKER_WITH_NEWLINE = re.compile(r"\n?<image>\n|\n<image>$")


@dataclass(frozen=True)
class PictureCell:
    value: str | bytes
    """A path, a `data:` URL, or the picture's file itself."""

    @property
    def path(self) -> str | None:
        return self.value if isinstance(self.value, str) and not self.value.startswith("data:") else None


Parts = list[str | PictureCell]


@dataclass(frozen=True)
class Conversation:
    """A row before its pictures are opened."""

    place: str
    turns: list[tuple[Role, Parts]]

    @property
    def pictures(self) -> list[PictureCell]:
        return [part for _, parts in self.turns for part in parts if isinstance(part, PictureCell)]


def read_conversation(row: Row) -> Conversation:
    """Every turn that says something. Raises `ToolUseError`."""
    chat = read_chat(row)
    if not (pictures := _pictures(row)):
        _refuse_unread_picture(row)
    if pictures and all(message.role != "user" for message in chat.messages):
        raise refusal(row.place, "the conversation has no turn from the human or user")
    marker, waiting = _marker(row, chat, len(pictures)), iter(pictures)
    turns = [(cast(Role, role), _parts(row, content, marker, waiting)) for role, content in chat.messages]
    if pictures and not any(isinstance(part, PictureCell) for _, parts in turns for part in parts):
        next(parts for role, parts in turns if role == "user")[:0] = pictures
    elif 0 < (unplaced := len(list(waiting))) < len(pictures):
        raise refusal(row.place, f"it names {len(pictures)} pictures, and its messages have no place for {unplaced}")
    return Conversation(row.place, [(role, tidy) for role, parts in turns if (tidy := _tidy(parts))])


def _marker(row: Row, chat: ParsedChat, pictures: int) -> re.Pattern[str] | None:
    """What marks a picture's place in a string: the form of `<image>` that occurs once for each picture."""
    texts = [content for _, content in chat.messages if isinstance(content, str)]
    marks = sum(text.count("<image>") for text in texts)
    if not marks or chat.markers == "text" or (chat.markers == "optional" and not pictures):
        return None
    for marker in (_ANY_MARKER, _MARKER_WITH_NEWLINE):
        if pictures and sum(len(marker.findall(text)) for text in texts) == pictures:
            return marker
    raise refusal(row.place, f"it has {marks} <image> marker(s) but names {pictures} picture(s)")


def _parts(row: Row, content: Any, marker: re.Pattern[str] | None, waiting: Iterator[PictureCell]) -> Parts:
    def next_picture() -> PictureCell:
        if (picture := next(waiting, None)) is None:
            raise refusal(row.place, "a message has a place for a picture, but the row names none for it")
        return picture

    if not isinstance(content, list):
        first, *rest = marker.split(_text(row, content)) if marker else [_text(row, content)]
        parts: Parts = [first]
        for text in rest:
            parts += [next_picture(), text]
        return parts
    parts = []
    for part in content:
        kind = _kind(part)
        if kind == "text":
            parts.append(_text(row, part["text"] if isinstance(part, dict) else part))
        elif kind != "image":
            raise refusal(row.place, f"a message holds text and pictures, not {part!r:.60}")
        elif named := next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None):
            parts.append(_picture(row, named))
        else:
            parts.append(next_picture())
    return parts


def _pictures(row: Row) -> list[PictureCell]:
    columns = {
        name: [_picture(row, item) for item in listed(as_json(row.cells.get(name))) if not is_blank(item)]
        for name in PICTURE_COLUMNS
    }
    # Beside an embedded picture, a file name is only a label.
    embedded = {name: cells for name, cells in columns.items() if any(cell.path is None for cell in cells)}
    return only_filled(row, embedded or columns)[1] or []


def _refuse_unread_picture(row: Row) -> None:
    """The row would pass for one of text alone."""
    for name, value in row.cells.items():
        if not is_known(name) and isinstance(value, str) and value.strip().lower().endswith(PICTURE_SUFFIXES):
            raise refusal(row.place, f"the picture {value!r:.200} belongs in {PICTURE_HINT}, not {name!r}")


def _picture(row: Row, value: Any) -> PictureCell:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if not isinstance(value, str | bytes):
        raise refusal(row.place, f"a picture must be a file name or embedded bytes, not {value!r:.60}")
    return PictureCell(value)


def _kind(part: Any) -> str | None:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if part.get("type") in ("image", "image_url", "input_image") or part.get("image"):
        return "image"
    return "text" if "text" in part and part.get("type") in (None, "text", "input_text", "output_text") else None


def _text(row: Row, value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        raise refusal(row.place, f"a question must be text, not {value!r:.60}")
    text = "" if value is None else str(value)
    if re.search(r"[\ud800-\udfff]", text):
        raise refusal(row.place, "the question holds half of a Unicode character")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _tidy(parts: Parts) -> Parts:
    """Joins neighbouring texts, and drops the space around the turn as a whole."""
    turn: Parts = []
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
