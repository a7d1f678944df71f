"""`families`: the models that can be compressed."""

import typer

from vlmfarm.commands.flags import Json
from vlmfarm.commands.local import PANEL

app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def families(as_json: Json = False) -> None:
    """List the model types that can be compressed and how each was tested, and what the others lack."""
    from vlmfarm.terminal.text import print_json, print_table
    from vlmfarm_engine.models.families import family_specs
    from vlmfarm_engine.models.families.lacking import LACKING

    specs = family_specs().values()
    if as_json:
        fields = ("model_type", "title", "served_by_genai", "tested_on")
        supported = [{field: getattr(spec, field) for field in fields} for spec in specs]
        print_json({"supported": supported, "unsupported": LACKING})
        return
    rows = [[spec.model_type, spec.title, "yes" if spec.served_by_genai else "no", spec.tested_on] for spec in specs]
    print_table(["TYPE", "FAMILY", "CHECKED IN GENAI", "TESTED ON"], rows)
    print()
    print_table(["NOT SUPPORTED", "BECAUSE"], sorted(map(list, LACKING.items())))
