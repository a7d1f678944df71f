"""The two ways to compress the language model, behind one interface."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import openvino as ov

from vlmfarm_core.manifest import Layer
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.calibrate.sequences import Sequences
from vlmfarm_engine.compress.allocation import Cost, plan_for_harm, plan_for_ratio
from vlmfarm_engine.compress.graph import insert_weights
from vlmfarm_engine.compress.head import round_head
from vlmfarm_engine.compress.layers import LayerSolver
from vlmfarm_engine.compress.plan import Plan, backup_grid, first_grid
from vlmfarm_engine.compress.sensitivity import output_sensitivities
from vlmfarm_engine.graph_weights import HEAD
from vlmfarm_engine.prompt import Prompt
from vlmfarm_engine.runtime.graphs import core, require_written


class Method(Protocol):
    @property
    def can_raise_precision(self) -> bool: ...

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        """At a share of 1 the recipe stands as given. Lower shares spend more bits, and at 0 all is int8."""


class Solver:
    can_raise_precision = True

    def __init__(
        self,
        recipe: Quantization,
        sequences: Sequences,
        layers: LayerSolver,
        scratch: Path,
        on_progress: Callable[[float, str], None],
    ) -> None:
        self._recipe, self._sequences, self._layers, self._scratch = recipe, sequences, layers, scratch
        self._on_progress = on_progress
        self._decoder = sequences.model.decoder
        blocks = [block for layer in self._decoder.layers for block in layer]
        self._writers = frozenset(block.full_name(block.writer) for block in blocks)
        self._shapes = {
            block.full_name(projection): block.weight(projection).shape
            for block in blocks
            for projection in (*block.readers, block.writer)
        }
        self._first_plan = {name: first_grid(shape[1], recipe) for name, shape in self._shapes.items()}

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        plan = self._plan(error_share)
        solution = self._layers.solve(plan, self._on_progress)
        layers = [
            Layer(
                name=name,
                precision=grid.precision,
                group_size=grid.group_size,
                method=self._recipe.method,
                error=solution[name].error,
            )
            for name, grid in plan.items()
        ]
        head_grid = backup_grid(self._recipe)
        solution[HEAD] = round_head(self._decoder.head.weight, self._decoder.norm.weight, head_grid)
        graph = core.read_model(float_graph)
        insert_weights(graph, solution, plan | {HEAD: head_grid}, self._writers)
        _save(graph, target)
        return [*layers, Layer(name=HEAD, precision=head_grid.precision, group_size=None, method="rounding")]

    def _plan(self, error_share: float) -> Plan:
        if error_share == 0 or self._recipe.ratio == 0:
            return dict.fromkeys(self._first_plan, backup_grid(self._recipe))
        plan = self._first_plan if self._recipe.ratio == 1 else plan_for_ratio(self._costs, self._recipe)
        return plan if error_share == 1 else plan_for_harm(self._costs, plan, error_share, self._recipe)

    @cached_property
    def _costs(self) -> dict[str, Cost]:
        solution = self._layers.solve(self._first_plan, self._on_progress)
        self._on_progress(1.0, "Measuring each layer's sensitivity")
        sensitivities = output_sensitivities(self._sequences, self._scratch)
        return {
            name: Cost((rows, columns), self._first_plan[name], float(sensitivities[name] @ solution[name].row_losses))
            for name, (rows, columns) in self._shapes.items()
        }


class Nncf:
    """More bits mean a lower `ratio`, by NNCF's own ranking."""

    def __init__(self, recipe: Quantization, prompts: Sequence[Prompt]) -> None:
        self._recipe, self._prompts = recipe, prompts
        # Without a backup precision, more bits would be floats in a bundle that calls itself compressed.
        has_backup = recipe.backup_precision != "none"
        self.can_raise_precision = has_backup and recipe.weight_format not in ("fp32", "fp16", "int8")

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        from vlmfarm_engine.compress.nncf_recipe import compress_with_nncf  # NNCF takes seconds to import

        recipe = self._recipe.model_copy(update={"ratio": self._recipe.ratio * error_share})
        graph, layers = compress_with_nncf(core.read_model(float_graph), recipe, self._prompts)
        _save(graph, target)
        return layers


def nncf_stand_in(recipe: Quantization) -> Quantization:
    """The nearest recipe of NNCF's, for a source that our solver cannot run."""
    return recipe.model_copy(update={"method": "nncf", "awq": True, "scale_estimation": True})


def _save(graph: ov.Model, target: Path) -> None:
    # An earlier round's file may still be mapped, and writing over it would pull it from under its reader.
    target.with_suffix(".bin").unlink(missing_ok=True)
    ov.save_model(graph, target, compress_to_fp16=False)
    require_written(target)
