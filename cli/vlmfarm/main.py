"""The `vlmfarm` command."""

import json
import sys
from itertools import takewhile
from typing import Annotated, Any, NoReturn

import typer

from vlmfarm.commands import demo, doctor, families, jobs, local, servers, submit, tokens
from vlmfarm.exits import exit_for
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.telemetry import opt_out_of_telemetry

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (demo, local, families, submit, jobs, servers, doctor, tokens):
    app.add_typer(group.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"vlmfarm {version('vlmfarm')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Compress vision-language models into verified int4 OpenVINO bundles."""


def main() -> None:
    opt_out_of_telemetry()
    as_json = "--json" in takewhile("--".__ne__, sys.argv)
    try:
        sys.exit(app(prog_name="vlmfarm", standalone_mode=not as_json) or 0)
    except VlmfarmError as error:
        _fail(error.code, error.message, as_json)
    except OSError as error:
        _fail(ErrorCode.INTERNAL, str(error), as_json)
    except _UsageError as error:
        _fail(ErrorCode.INVALID_REQUEST, error.format_message(), as_json)


def _fail(code: ErrorCode, message: str, as_json: bool) -> NoReturn:
    from vlmfarm.terminal.text import print_note

    print_note("Error", message, "bold red")
    if as_json:
        print(json.dumps({"error": {"code": code, "message": message}}))
    sys.exit(exit_for(code))
