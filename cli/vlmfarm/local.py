"""The engine in this process: no server, no queue."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from vlmfarm.extras import require_extra
from vlmfarm.options import build_spec
from vlmfarm_core.manifest import Manifest
from vlmfarm_core.progress import Listener
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.settings import load_settings
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_core.telemetry import opt_out_of_telemetry

StrPath = str | PathLike[str]


def compress(model: StrPath, out_dir: StrPath, *, listener: Listener | None = None, **options: Any) -> Manifest:
    """Compresses `model` into a bundle in `out_dir`, which is written only when every check passes.

    `options` are the flags of `vlmfarm compress`, with underscores: `group_size=64, dataset="photos/"`.
    `listener` hears progress and notices. Raises `VlmfarmError`.
    """
    spec = build_spec(CompressionSpec, {**options, "model": model})
    _prepare_engine()
    from vlmfarm_engine.pipeline import run

    settings = load_settings()
    request = EngineRequest(
        spec=spec,
        out_dir=Path(out_dir).expanduser().absolute(),
        scratch_dir=settings.scratch_dir,
        cache_dir=settings.cache_dir,
        cache_limit=settings.cache_limit,
    )
    return run(request, listener or (lambda event: None))


def ask(bundle: StrPath, question: str, images: StrPath | Sequence[StrPath] = (), *, max_new_tokens: int = 128) -> str:
    """The bundle's greedy answer to a question about any number of picture files. Raises `VlmfarmError`."""
    _prepare_engine()
    from vlmfarm_engine.runtime.ask import ask as answer

    files = [images] if isinstance(images, str | PathLike) else images
    pictures = [Path(file).expanduser() for file in files]
    return answer(Path(bundle).expanduser(), question, pictures, max_new_tokens=max_new_tokens)


def _prepare_engine() -> None:
    require_extra("engine")
    opt_out_of_telemetry()
