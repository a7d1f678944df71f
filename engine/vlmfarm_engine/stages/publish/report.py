"""Fill the templates from a manifest."""

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from vlmfarm_core.manifest import Manifest
from vlmfarm_engine.models.graphs.files import model_graphs, part_name
from vlmfarm_engine.samples.sample import Picture
from vlmfarm_engine.stages.publish.plot import layer_plot

REPORT = "report.html"
MODEL_CARD = "README.md"
_THUMBNAIL = (320, 320)


def write_report(bundle: Path, manifest: Manifest, thumbnails: Sequence[Sequence[str]] = ()) -> None:
    """`thumbnails` are those of `manifest.examples`. Call it before the files are listed, since it adds two."""
    parts = {part_name(graph.name): graph.with_suffix(".bin").stat().st_size for graph in model_graphs(bundle)}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(plain=_plain_markdown)
    values: dict[str, object] = {
        "manifest": manifest,
        "parts": parts,
        "plot": layer_plot(manifest.layers),
        "thumbnails": thumbnails,
        "by_genai": any(figures.runtime.startswith("GenAI") for figures in manifest.runtimes),
    }
    for _ in range(2):  # The bundle's size includes these two files.
        values["size"] = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
        for name in (REPORT, MODEL_CARD):
            (bundle / name).write_text(templates.get_template(name).render(values), encoding="utf-8")


def thumbnail(picture: Picture) -> str:
    image = picture.open().copy()
    image.thumbnail(_THUMBNAIL)
    content = io.BytesIO()
    image.save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _plain_markdown(text: object) -> str:
    """One line that Markdown shows as it is, in a table too."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(str(text).split()))
