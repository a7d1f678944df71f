"""`doctor`: checks each configured service, and says what to fix."""

import typer

from vlmfarm.commands.flags import DataDir, Json, Url
from vlmfarm.commands.servers import PANEL
from vlmfarm.exits import Exit

app = typer.Typer()

_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}


@app.command(rich_help_panel=PANEL)
def doctor(data_dir: DataDir = None, url: Url = None, as_json: Json = False) -> None:
    """Check this machine and each configured service, and say what to fix."""
    from rich.text import Text

    from vlmfarm.diagnosis import diagnose
    from vlmfarm.terminal.text import print_json, print_table
    from vlmfarm_core.settings import load_settings

    findings = diagnose(load_settings(data_dir=data_dir, url=url))
    if as_json:
        print_json(findings)
    else:
        rows: list[list[str | Text]] = []
        for finding in findings:
            rows.append([finding.subject, Text(finding.state, _STYLES[finding.state]), finding.detail])
            if finding.fix:
                rows.append(["", "", f"Fix: {finding.fix}"])
        print_table(["CHECK", "STATE", "DETAIL"], rows)
    if any(finding.state == "fault" for finding in findings):
        raise typer.Exit(Exit.FAILED)
