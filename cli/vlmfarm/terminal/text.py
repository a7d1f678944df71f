"""Plain text for the terminal. Users' text is never read as markup or as an escape sequence."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from pydantic import TypeAdapter
from rich.console import Console
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def clock(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def print_json(value: object, *, one_line: bool = False) -> None:
    print(TypeAdapter(object).dump_json(value, indent=None if one_line else 2).decode(), flush=True)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """A label and a value to a line. A value of None is left out."""
    for label, value in fields:
        if value is not None:
            out.print(Text.assemble((f"{label:<9}", "bold"), printable(str(value))))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """One line to a row at any width, so that ids can be copied and lines piped."""
    table = [[Text(name, "bold") for name in header]]
    table += [[Text(" ".join(printable(cell).split())) if isinstance(cell, str) else cell for cell in r] for r in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
    out.print(Text("\n").join(Text("  ").join(row) for row in table))


def print_note(label: str, message: str, style: str) -> None:
    err.print(Text.assemble((f"{label}: ", style), printable(message)))


def print_error(code: str, message: str, as_json: bool) -> None:
    """On standard error, for a command whose result is on standard output."""
    if as_json:
        err.print(json.dumps({"error": {"code": code, "message": message}}))
    else:
        print_note("Error", message, "bold red")
