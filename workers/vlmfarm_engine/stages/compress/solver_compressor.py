"""Our solver as a `Compressor`: plans a grid for each projection, solves them, and writes the graph."""

import math
from functools import cached_property
from pathlib import Path

from vlmfarm_core.manifest import Layer
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.graphs.compiled import core, save_graph
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.models.matmul import bf16_matmuls
from vlmfarm_engine.stages.calibrate.effort import effort_of
from vlmfarm_engine.stages.calibrate.sequences import Sequences
from vlmfarm_engine.stages.compress.allocation import (
    ProjectionCost,
    plan_for_error_share,
    plan_for_ratio,
    smallest_plan,
)
from vlmfarm_engine.stages.compress.graph import insert_weights
from vlmfarm_engine.stages.compress.layers import LayerSolver
from vlmfarm_engine.stages.compress.plan import Plan, backup_grid, first_grid
from vlmfarm_engine.stages.compress.sensitivity import layers_divergence, output_sensitivities
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.system.hardware import multiplies_in_bf16
from vlmfarm_storage.objects import ObjectStore

_LEAST_KL = 1e-9


class SolverCompressor:
    """`shared` is a store for finished layers, from which another worker can go on.

    With `smallest`, a projection may also get fewer bits than the recipe's.
    """

    can_raise_precision = True

    def __init__(
        self,
        recipe: Quantization,
        sequences: Sequences,
        shared: ObjectStore | None,
        context: JobContext,
        smallest: bool,
    ) -> None:
        self._plan_for_share = smallest_plan if smallest else plan_for_error_share
        self._recipe, self._sequences, self._scratch = recipe, sequences, context.scratch
        self._on_progress = context.progress.advance
        self._layers = LayerSolver(sequences, effort_of(recipe).beams, shared, context)
        self._decoder = sequences.model.decoder
        blocks = [block for layer in self._decoder.layers for block in layer]
        self._output_projections = frozenset(block.full_name(block.output_projection) for block in blocks)
        self._shapes = {
            block.full_name(projection): block.weight(projection).shape
            for block in blocks
            for projection in block.projections
        }
        if recipe.all_layers:
            self._shapes[HEAD] = self._decoder.head.weight.shape
        self._first_plan = self._with_head({name: first_grid(shape[1], recipe) for name, shape in self._shapes.items()})

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        plan = self._with_head(self._plan(error_share))
        solution = self._layers.solve(plan)
        graph = core.read_model(float_graph)
        insert_weights(graph, solution, plan, self._output_projections)
        save_graph(graph, target)
        rounded = {HEAD} if plan[HEAD].bits == 8 else set()
        return [
            Layer(
                name=name,
                precision=grid.precision,
                group_size=grid.group_size,
                method="rounding" if name in rounded else self._recipe.method,
                error=None if name in rounded else solution[name].error,
            )
            for name, grid in plan.items()
        ]

    def _with_head(self, plan: Plan) -> Plan:
        return plan if HEAD in plan else plan | {HEAD: backup_grid(self._recipe)}

    def _plan(self, error_share: float) -> Plan:
        if error_share == 0 or self._recipe.ratio == 0:
            return dict.fromkeys(self._first_plan, backup_grid(self._recipe))
        plan = self._first_plan if self._recipe.ratio == 1 else plan_for_ratio(self._costs, self._recipe)
        return plan if error_share == 1 else self._plan_for_share(self._costs, plan, error_share, self._recipe)

    @cached_property
    def _costs(self) -> dict[str, ProjectionCost]:
        solution = self._layers.solve(self._first_plan)
        self._on_progress(1.0, "Measuring each layer's sensitivity")
        with bf16_matmuls(multiplies_in_bf16()):
            sensitivities = output_sensitivities(self._sequences, self._scratch)
            kl = {name: float(sensitivities[name] @ solution[name].row_losses) / 2 for name in self._shapes}
            if HEAD in kl:
                # The estimate holds for the head. Layers add far less, since later ones make up for their errors.
                layers = kl.keys() - {HEAD}
                measured = layers_divergence(self._sequences, self._first_plan, solution)
                factor = max(measured, _LEAST_KL) / max(math.fsum(kl[name] for name in layers), _LEAST_KL)
                kl.update({name: kl[name] * factor for name in layers})
        return {
            name: ProjectionCost((rows, columns), self._first_plan[name], kl[name])
            for name, (rows, columns) in self._shapes.items()
        }
