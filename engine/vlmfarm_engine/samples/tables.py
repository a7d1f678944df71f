"""Reads the rows of CSV, JSON Lines, JSON and Parquet files, as streams."""

import csv
import json
import re
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, TextIO, cast

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.samples.columns import (
    PICTURE_COLUMNS,
    PICTURE_HINT,
    QUESTION_COLUMNS,
    QUESTION_HINT,
    Row,
    column_name,
    is_blank,
    is_known,
    make_row,
    refusal,
)

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_ROW_CHARACTERS = 256 * 2**20
MAX_ROW_GROUP_BYTES = 2**30
_TITLE_ROWS = 10
_CHUNK = 2**20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_table(path: str, file: Path) -> Generator[Row]:
    """Leaves out blank rows. In CSV and JSON Lines, rows are numbered as a spreadsheet or an editor shows them."""
    suffix = Path(path).suffix.lower()
    reader = {".csv": _csv, ".tsv": _csv, ".parquet": _parquet}.get(suffix, _json)
    try:
        for row in reader(path, file):
            if not all(map(is_blank, row.cells.values())):
                yield row
    except UnicodeDecodeError as error:
        raise refusal(path, "it is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from error


def _csv(name: str, file: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # A cell may hold a whole picture.
    with file.open(encoding="utf-8-sig", newline="") as text:
        delimiter, number = _find_header(name, text)
        text.seek(0)
        records = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            header = next(islice(records, number - 1, None))
            while not header[-1].strip():
                header.pop()
            for record in records:
                place = f"{name}, row {(number := number + 1)}"
                if not all(map(is_blank, record[len(header) :])):
                    raise refusal(place, f"it has more cells than the header. Quote text that holds {delimiter!r}")
                if record[: len(header)] != header:  # files that were joined repeat it
                    yield make_row(place, zip(header, chain(record, repeat("")), strict=False))
        except csv.Error as error:
            raise refusal(f"{name}, row {number + 1}", f"its quotes are not valid CSV ({error})") from error


def _find_header(name: str, text: TextIO) -> tuple[str, int]:
    """The delimiter is the one that makes a question column appear, and the header is the row where it does."""
    lines = [text.readline(_CHUNK) for _ in range(_TITLE_ROWS)]
    found = [
        (-sum(map(is_known, record)), number, delimiter)
        for delimiter in ",;\t|"
        for number, line in enumerate(lines, 1)
        for record in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if any(column_name(cell) in QUESTION_COLUMNS for cell in record)
    ]
    if not found:
        raise refusal(name, f"it needs a header with {QUESTION_HINT}, but starts with {lines[0].strip()[:80]!r}")
    _, number, delimiter = min(found)
    return delimiter, number


def _json(name: str, file: Path) -> Iterator[Row]:
    """The content decides between an array and lines, since files are often given the other suffix."""
    with file.open(encoding="utf-8-sig") as text:
        is_array = text.read(_CHUNK).lstrip().startswith("[")
        text.seek(0)
        yield from (
            _json_values(name, text, is_array) if is_array or name.lower().endswith(".json") else _lines(name, text)
        )


def _lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS), ""), 1):
        place = f"{name}, row {number}"
        if len(line) == MAX_ROW_CHARACTERS:
            raise _too_long(place)
        if not line.isspace():
            try:
                value = json.loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise _not_json(place, error) from error
            yield _json_row(place, value)


def _json_values(name: str, text: TextIO, is_array: bool) -> Iterator[Row]:
    """The items of one array, or else the values that follow one another. One of them is in memory at a time."""
    decoder, buffer, number = json.JSONDecoder(), text.read(_CHUNK), 1
    start, is_open = (buffer.index("[") + 1, True) if is_array else (0, False)
    while True:
        start = cast(re.Match[str], _BETWEEN_VALUES.match(buffer, start)).end()
        if is_array and buffer.startswith("]" if is_open else "[", start):
            start, is_open = start + 1, not is_open
            continue
        try:
            value, start = decoder.raw_decode(buffer, start)
        except (ValueError, RecursionError) as error:
            buffer, start = buffer[start:], 0
            if len(buffer) >= MAX_ROW_CHARACTERS:
                raise _too_long(f"{name}, row {number}") from error
            if more := text.read(max(_CHUNK, len(buffer))):
                buffer += more
            elif buffer or is_open:
                raise _not_json(f"{name}, row {number}", error) from error
            else:
                return
        else:
            yield _json_row(f"{name}, row {number}", value)
            number += 1


def _not_json(place: str, error: Exception) -> VlmfarmError:
    return refusal(place, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _too_long(place: str) -> VlmfarmError:
    return refusal(place, f"it is not valid JSON, or is longer than the limit of {MAX_ROW_CHARACTERS >> 20} MiB")


def _json_row(place: str, value: Any) -> Row:
    return make_row(place, value.items() if isinstance(value, dict) else [("value", value)])


def _parquet(name: str, file: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            _check_parquet(name, table)
            columns = [column for column in table.schema_arrow.names if is_known(column)]
            batches = table.iter_batches(batch_size=4, columns=columns, use_threads=False)
            for number, cells in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield make_row(f"{name}, row {number}", cells.items())
    except (pyarrow.ArrowException, OSError) as error:
        raise refusal(name, f"it is not a readable Parquet file ({error})") from error


def _check_parquet(name: str, table: Any) -> None:
    columns = make_row(name, ((field.name, str(field.type)) for field in table.schema_arrow)).cells
    if columns.keys().isdisjoint(QUESTION_COLUMNS):
        raise refusal(name, f"it needs {QUESTION_HINT}, but has {', '.join(columns)}")
    unread = [column for column, kind in columns.items() if "binary" in kind and not is_known(column)]
    if unread and columns.keys().isdisjoint(PICTURE_COLUMNS):
        raise refusal(name, f"pictures belong in {PICTURE_HINT}, not {unread[0]}")
    if any(table.metadata.row_group(i).total_byte_size > MAX_ROW_GROUP_BYTES for i in range(table.num_row_groups)):
        raise refusal(name, f"a row group is larger than the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB")
