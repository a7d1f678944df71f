"""`demo`: one model through the API, the queue and a worker, with nothing to set up."""

import random
import shlex
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from vlmfarm.commands.flags import DataDir, with_spec_flags
from vlmfarm.commands.local import PANEL
from vlmfarm.extras import require_extra
from vlmfarm_core.errors import ErrorCode, VlmfarmError

app = typer.Typer()

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What animal is in this picture, and what does it look like?"


@app.command(rich_help_panel=PANEL)
@with_spec_flags
def demo(
    options: dict[str, Any],
    source: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")] = MODEL,
    data_dir: DataDir = None,
) -> None:
    """Start a farm, compress one model on it, and try the bundle. Without flags, the method is `fast`."""
    require_extra("worker")
    from vlmfarm import local
    from vlmfarm.private_farm import private_farm
    from vlmfarm.terminal.jobs import finish, wait_with_progress
    from vlmfarm.terminal.results import print_bundle
    from vlmfarm.terminal.text import err, print_fields, printable
    from vlmfarm_core.settings import load_settings

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    data_dir = load_settings(data_dir=data_dir).data_dir
    model = options.pop("model", source)
    options = options or {"method": "fast"}  # `auto` can take over ten minutes on two cores without bf16.
    with private_farm(data_dir) as client:
        err.print(f"Sending {printable(model)} through the API at {client.url}, its queue and a worker.")
        if shortage := client.estimate(model, **options).waiting:
            raise VlmfarmError(ErrorCode.OUT_OF_MEMORY, shortage)
        job = wait_with_progress(client, client.submit(model, **options))
        bundle = data_dir / "demo" / job.id
        if job.status != "succeeded":
            bundle.parent.mkdir(exist_ok=True)
            bundle.with_suffix(".log").write_text("".join(client.logs(job)), encoding="utf-8")
            err.print(f"The engine's log is in {bundle.with_suffix('.log')}.")
        finish([job])
        manifest = client.pull(job, bundle)
    print_bundle(manifest, str(bundle))

    photo = _save_photo(bundle.with_name("cat.png"))
    print_fields([("Picture", photo), ("Question", QUESTION)])
    print_fields([("Answer", local.ask(bundle, QUESTION, photo, max_new_tokens=64).strip())])
    again = shlex.join(["vlmfarm", "ask", str(bundle), "--image", str(photo), "What colour are its eyes?"])
    err.print(f"\nAsk your own: {again}")


def _save_photo(path: Path) -> Path:
    """A photo that calibration never sees."""
    from vlmfarm_engine.samples.builtin.photos import crop_photo

    crop_photo("verification", 0, random.Random(0)).save(path)
    return path
