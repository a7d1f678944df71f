"""Finds the tables among a set's files."""

import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path, PurePosixPath

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.samples.columns import PICTURE_COLUMNS, QUESTION_COLUMNS, QUESTION_HINT
from vlmfarm_engine.samples.tables import TABLE_SUFFIXES, read_table
from vlmfarm_storage.sources import FileSource

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
# A set of many shards can be hundreds of gigabytes on a server. A few from across it are enough to choose from.
_MOST_SHARDS = 8
_TRAIN = re.compile(r"(^|/)train[/.-]")


def find_tables(source: FileSource, local: Callable[[str], Path], notices: list[str]) -> list[str]:
    """In reading order. A bare folder of pictures has none. `local` gives a file of the source on this machine."""
    tables = sorted(path for path in source.paths if path.lower().endswith(TABLE_SUFFIXES))
    if metadata := [path for path in tables if PurePosixPath(path).stem.lower() == "metadata"]:
        metadata = _training_split(metadata)
        if len({PurePosixPath(path).parent for path in metadata}) < len(metadata):
            raise _ambiguous(metadata)
        return metadata
    if shards := [path for path in tables if path.lower().endswith(".parquet")]:
        shards = _training_split(shards)
        return shards[:: -(-len(shards) // _MOST_SHARDS)]

    columns = {path: _columns(path, local(path)) for path in tables}
    found = _training_split([path for path in tables if columns[path] & set(QUESTION_COLUMNS)])
    if len(found) > 1:
        raise _ambiguous(found)
    if not found:
        _refuse_unread_questions(source, columns)
        if tables:
            notices.append(f"The sample set's JSON files were ignored, because none has {QUESTION_HINT}.")
    return found


def _training_split(paths: list[str]) -> list[str]:
    return [path for path in paths if _TRAIN.search(path)] or paths


def _columns(path: str, file: Path) -> set[str]:
    with closing(read_table(path, file)) as rows:
        return next((set(row.cells) for row in rows), set())


def _refuse_unread_questions(source: FileSource, columns: dict[str, set[str]]) -> None:
    """Asking our own questions would hide that the user's were not read. JSON files are often mere notes."""
    for path, names in columns.items():
        if names & set(PICTURE_COLUMNS) or not path.lower().endswith(".json"):
            raise VlmfarmError(ErrorCode.INVALID_DATASET, f"{path} has no rows with {QUESTION_HINT}.")
    if workbooks := [path for path in source.paths if path.lower().endswith(_WORKBOOKS)]:
        raise VlmfarmError(ErrorCode.INVALID_DATASET, f"{min(workbooks)} is a workbook. Save it as CSV UTF-8.")


def _ambiguous(paths: list[str]) -> VlmfarmError:
    message = f"The sample set is ambiguous: {' and '.join(paths[:5])} each could be its table. Keep one of them."
    return VlmfarmError(ErrorCode.INVALID_DATASET, message)
