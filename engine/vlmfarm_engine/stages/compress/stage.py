"""The compress stage."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from vlmfarm_core.manifest import Layer
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.graphs.compiled import core, save_graph
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.stages.calibrate.stage import CalibrationData
from vlmfarm_engine.stages.compress.solver_compressor import SolverCompressor
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.export.stage import Export
from vlmfarm_storage.objects import open_store


class Compressor(Protocol):
    """One way to compress the language model. It keeps what it has worked out, so a second round costs less."""

    @property
    def can_raise_precision(self) -> bool: ...

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]: ...


def choose_compressor(
    recipe: Quantization,
    smallest: bool,
    family: Family,
    calibration: CalibrationData,
    progress_url: str | None,
    context: JobContext,
) -> Compressor:
    if calibration.sequences is None:
        return NncfCompressor(recipe, family.feeder, calibration.prompts)
    shared = open_store(progress_url) if progress_url else None
    return SolverCompressor(recipe, calibration.sequences, shared, context, smallest)


def compress(compressor: Compressor, exported: Export, bundle: Path, error_share: float) -> list[Layer]:
    """Fills `bundle` with a whole stateful model, and returns what ran on each matrix of its language model.

    `error_share` is how much of the recipe's rounding error to keep. At 1 the recipe stands as given, lower shares
    spend more bits, and at 0 every layer is int8. Only the search for the smallest bundle goes above 1.
    """
    if not (bundle / LANGUAGE_GRAPH).exists():  # Later rounds change only the language model.
        graphs = shutil.ignore_patterns("openvino_*_model.xml", "openvino_*_model.bin")
        shutil.copytree(exported.float_dir, bundle, ignore=graphs, dirs_exist_ok=True)
        shutil.copytree(exported.other_graphs_dir, bundle, dirs_exist_ok=True)
    return compressor.write(exported.float_dir / LANGUAGE_GRAPH, bundle / LANGUAGE_GRAPH, error_share)


class NncfCompressor:
    """More bits mean a lower `ratio`, by NNCF's own ranking."""

    def __init__(self, recipe: Quantization, feeder: GraphFeeder, prompts: Sequence[Prompt]) -> None:
        self._recipe, self._feeder, self._prompts = recipe, feeder, prompts
        # Without a backup precision, more bits would be floats in a bundle that calls itself compressed.
        has_backup = recipe.backup_precision != "none" and recipe.quant_mode not in ("f8e4m3", "f8e5m2")
        self.can_raise_precision = has_backup and recipe.weight_format not in ("fp32", "fp16", "int8")

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        from vlmfarm_engine.stages.compress.nncf_recipe import compress_with_nncf  # NNCF takes seconds to import

        recipe = self._recipe.model_copy(update={"ratio": self._recipe.ratio * error_share})
        graph, layers = compress_with_nncf(core.read_model(float_graph), recipe, self._feeder, self._prompts)
        save_graph(graph, target)
        return layers
