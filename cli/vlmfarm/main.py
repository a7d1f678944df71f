"""The `vlmfarm` command."""

import sys
from typing import Annotated, NoReturn

import typer

from vlmfarm.commands import demo, doctor, families, jobs, local, servers, submit, tokens
from vlmfarm.exits import Exit, exit_for
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.telemetry import opt_out_of_telemetry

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
    try:
        app(prog_name="vlmfarm")
    except VlmfarmError as error:
        _fail(error.message, exit_for(error.code))
    except OSError as error:
        _fail(str(error), Exit.FAILED)


def _fail(message: str, code: Exit) -> NoReturn:
    from vlmfarm.terminal.text import print_note

    print_note("Error", message, "bold red")
    sys.exit(code)
