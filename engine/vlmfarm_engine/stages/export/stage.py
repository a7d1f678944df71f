"""The export stage. It loads no model library itself, so that its child process can start early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families import check_supported, read_model_config
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, MOST_FLOAT_BYTES
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.stages.fetch.model import ResolvedModel
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.child import ChildDiedError, ChildProcess
from vlmfarm_engine.system.hardware import engine_threads
from vlmfarm_engine.system.versions import code_version

_FLOAT_EXPORT = f"{__package__}.float_export"
_OTHER_GRAPHS = f"{__package__}.other_graphs"
_ACTIVATIONS = f"{__package__}.activations"
_VISION_SAMPLES = 8
"""Their inputs to the vision tower are all held in memory."""


@dataclass(frozen=True)
class Export:
    float_dir: Path
    """Every graph in float, with the processor's and the tokenizer's files."""
    other_graphs_dir: Path
    """The graphs other than the language model's, in the precision that the bundle has them in."""
    drafting_dir: Path | None
    """Has the language graph that decodes for the float model: the float one or, if that is large, one in int8.

    A large model that NNCF compresses has none.
    """


class ExportRunner:
    """Tracing and NNCF's int8 pass use one core each, so with cores to spare they run in a child process.

    Make it early: the child then imports its libraries while the parent imports its own.
    """

    def __init__(self, model: ResolvedModel, cache: Cache) -> None:
        family_module = check_supported(read_model_config(model.configs())).module
        self.key = content_key(code_version(_FLOAT_EXPORT, family_module), model.digest)
        self.cached = cache.find("exports", self.key)
        self._child = None
        if not self.cached and engine_threads() > 1:
            self._child = ChildProcess(_FLOAT_EXPORT, {"OMP_NUM_THREADS": "1"}, tuned=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()

    @property
    def traces_here(self) -> bool:
        """The tracer patches PyTorch for its whole process, so nothing else may use PyTorch meanwhile."""
        return not (self.cached or self._child)

    def call(self, function: str, *arguments: object) -> None:
        try:
            if self._child:
                self._child.call(function, *arguments)
            else:
                resolve_name(function)(*arguments)
        except ChildDiedError as death:
            code = ErrorCode.OUT_OF_MEMORY if death.ran_out_of_memory else ErrorCode.EXPORT_FAILED
            raise VlmfarmError(code, f"The exporter ended with status {death.status}; the log may say why.") from None


def export(checkpoint: Path, recipe: Quantization, runner: ExportRunner, cache: Cache) -> Export:
    """Closes `runner`, whose memory the later stages need."""
    precision = recipe.weight_format if recipe.weight_format in ("fp32", "fp16") else "int8"

    def trace(folder: Path) -> None:
        runner.call(f"{_FLOAT_EXPORT}:export_float", checkpoint, folder)

    def compress_others(folder: Path) -> None:
        runner.call(f"{_OTHER_GRAPHS}:compress_other_graphs", float_dir, folder, precision)

    def compress_language(folder: Path) -> None:
        runner.call(f"{_OTHER_GRAPHS}:compress_language_graph", float_dir, folder)

    with runner:
        float_dir = runner.cached or cache.entry("exports", runner.key, trace)
        key = content_key(runner.key, code_version(_OTHER_GRAPHS))
        other_graphs_dir = cache.entry("other_graphs", content_key(key, precision), compress_others)
        drafting_dir: Path | None = float_dir
        if (float_dir / LANGUAGE_GRAPH).with_suffix(".bin").stat().st_size > MOST_FLOAT_BYTES:
            drafting_dir = None if recipe.method == "nncf" else cache.entry("other_graphs", key, compress_language)
        return Export(float_dir, other_graphs_dir, drafting_dir)


def with_static_vision(exported: Export, samples: Sequence[Sample], recipe: Quantization, cache: Cache) -> Export:
    """For a recipe that quantizes the vision tower's activations."""
    if not (pictured := [sample for sample in samples if sample.pictures][:_VISION_SAMPLES]):
        message = "The vision tower's activations cannot be quantized: no calibration sample has a picture."
        raise VlmfarmError(ErrorCode.INVALID_DATASET, message)

    def quantize(folder: Path) -> None:
        resolve_name(f"{_ACTIVATIONS}:quantize_vision")(
            exported.float_dir, exported.other_graphs_dir, pictured, recipe, folder
        )

    options = recipe.vision_activations, recipe.sym, recipe.smooth_quant_alpha
    key = content_key(code_version(_ACTIVATIONS), str(exported.other_graphs_dir), samples_digest(pictured), options)
    return replace(exported, other_graphs_dir=cache.entry("other_graphs", key, quantize))
