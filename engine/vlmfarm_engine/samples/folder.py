"""Joins a set's rows with its picture files."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.samples.builtin.questions import picture_question
from vlmfarm_engine.samples.columns import Row, refusal
from vlmfarm_engine.samples.formats import ToolUseError
from vlmfarm_engine.samples.labels import Labels, read_labels
from vlmfarm_engine.samples.picture_files import PictureFiles
from vlmfarm_engine.samples.pictures import UnreadablePictureError, check_size, keep_picture
from vlmfarm_engine.samples.sample import Picture, Sample, Turn
from vlmfarm_engine.samples.tables import read_table
from vlmfarm_engine.samples.turns import Conversation, Parts, PictureCell, read_conversation
from vlmfarm_engine.system.cache import Cache
from vlmfarm_engine.system.pinned_files import local_copy
from vlmfarm_storage.sources import FileSource
from vlmfarm_storage.sources.roots import Roots

MAX_CONVERSATION_CHARACTERS = 1_000_000
MAX_PICTURES_PER_ROW = 16


@dataclass(frozen=True)
class CheckedRow:
    """A conversation that ends with the user's turn. Its pictures exist, and are not decoded yet."""

    conversation: Conversation
    labels: Labels
    files: dict[str, str | Path]
    """What `PictureFiles.find` gave for each picture's path."""


class SampleFolder:
    def __init__(self, source: FileSource, roots: Roots, cache: Cache, notices: list[str]) -> None:
        self._source, self._cache, self._notices = source, cache, notices
        self._files = PictureFiles(source, roots)
        self._opened: dict[str | Path, Picture] = {}
        self.names_pictures = False

    def rows(self, tables: list[str]) -> Iterator[CheckedRow]:
        """Without a table, each picture is a row."""
        if not tables:
            for path in self._files.all():
                yield CheckedRow(Conversation(path, [("user", [PictureCell(path)])]), (), {path: path})
        for table in tables:
            for row in read_table(table, local_copy(self._source, table, self._cache)):
                if checked := self._check(table, row):
                    yield checked

    def has_picture_files(self) -> bool:
        return bool(self._files.all())

    def sample(self, row: CheckedRow, number: int) -> Sample:
        """`number` counts the samples that were taken before it."""
        place = row.conversation.place
        *history, (_, question) = row.conversation.turns
        if not history and not any(isinstance(part, str) for part in question):
            question = [*question, picture_question(number)]
            if place not in row.files:
                self._notice("Rows with a picture and an empty question were given a built-in question.")

        def opened(parts: Parts) -> tuple[str | Picture, ...]:
            return tuple(part if isinstance(part, str) else self._picture(row, part) for part in parts)

        return Sample(opened(question), row.labels, tuple(Turn(role, opened(parts)) for role, parts in history), place)

    def _check(self, table: str, row: Row) -> CheckedRow | None:
        try:
            turns = read_conversation(row).turns
        except ToolUseError:
            self._notice("Conversations that call tools were left out.")
            return None
        asked = max((index + 1 for index, (role, _) in enumerate(turns) if role == "user"), default=0)
        if not asked:
            if any(role == "assistant" for role, _ in turns):
                raise refusal(row.place, "the conversation has no turn from the human or user")
            return None
        conversation = Conversation(row.place, turns[:asked])
        replies = [
            "".join(p for p in parts if isinstance(p, str)) for role, parts in turns[asked:] if role == "assistant"
        ]
        characters = sum(len(part) for _, parts in conversation.turns for part in parts if isinstance(part, str))
        if characters > MAX_CONVERSATION_CHARACTERS:
            raise refusal(row.place, f"it is longer than the limit of {MAX_CONVERSATION_CHARACTERS:,} characters")
        self.names_pictures |= bool(pictures := conversation.pictures)
        if len(pictures) > MAX_PICTURES_PER_ROW:
            self._notice(f"Rows with more than the limit of {MAX_PICTURES_PER_ROW} pictures were left out.")
            return None
        files = {cell.path: self._files.find(row.place, table, cell.path) for cell in pictures if cell.path is not None}
        return CheckedRow(conversation, read_labels(row, replies[-1] if replies else None), files)

    def _picture(self, row: CheckedRow, cell: PictureCell) -> Picture:
        place = row.conversation.place
        try:
            if cell.path is None:
                return keep_picture(embedded_bytes(cell), self._cache)
            if (file := row.files[cell.path]) not in self._opened:
                self._opened[file] = keep_picture(self._read(file), self._cache)
            return self._opened[file]
        except UnreadablePictureError as error:
            name = "embedded picture" if cell.path is None else f"picture {cell.path!r}"
            raise refusal(place, f"the {name} {error}") from error
        except PermissionError as error:
            raise refusal(place, f"the picture {cell.path!r} cannot be read: {error.strerror}") from error
        except VlmfarmError as error:
            if error.code == ErrorCode.INVALID_REQUEST:
                raise refusal(place, error.message.rstrip(".")) from error
            raise

    def _read(self, file: str | Path) -> bytes:
        check_size(file.stat().st_size if isinstance(file, Path) else self._source.file(file).size)
        return (file if isinstance(file, Path) else local_copy(self._source, file, self._cache)).read_bytes()

    def _notice(self, message: str) -> None:
        if message not in self._notices:
            self._notices.append(message)


def embedded_bytes(cell: PictureCell) -> bytes:
    if isinstance(cell.value, bytes):
        return cell.value
    try:
        return base64.b64decode(cell.value.partition(",")[2])
    except ValueError as error:
        raise UnreadablePictureError("is not valid base64") from error
