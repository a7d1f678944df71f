"""Our solver as a `Compressor`: plans a grid for each projection, solves them, and writes the graph."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from vlmfarm_core.manifest import Layer, SolverStep
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.experts import DOWN, GATE, UP
from vlmfarm_engine.models.float_model.structure import BlockOutput, RoutedExperts, SharedInput, Step
from vlmfarm_engine.models.graphs.compiled import core, save_graph
from vlmfarm_engine.models.graphs.weights import HEAD, graph_weights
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
from vlmfarm_engine.stages.compress.head import round_rows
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
        self._shapes: dict[str, Sequence[int]] = dict(self._decoder.shapes)
        if recipe.all_layers:
            self._shapes[HEAD] = self._decoder.head.weight.shape
        grids = {name: first_grid(rows, columns, recipe) for name, (rows, columns) in self._shapes.items()}
        self._first_plan = self._with_head(grids)

    def write(self, float_graph: Path, target: Path, error_share: float) -> list[Layer]:
        plan = self._with_head(self._plan(error_share))
        solution, graph, int8 = self._layers.solve(plan), core.read_model(float_graph), backup_grid(self._recipe)
        # What is no linear module of a layer, such as a router that is a bare tensor.
        others = {
            weight.name: round_rows(torch.from_numpy(weight.rows()), torch.ones(weight.shape[1]), int8)
            for weight in graph_weights(graph)
            if weight.name not in solution
        }
        plan, solution = plan | dict.fromkeys(others, int8), solution | others
        steps = [step for layer in self._decoder.structure for step in layer.steps]
        insert_weights(graph, solution, plan, [(HEAD,), *filter(None, map(_unfolded, steps))])
        save_graph(graph, target)
        rounded = others.keys() | ({HEAD} if plan[HEAD].bits == 8 else set())
        skipped = {name: parts for step in steps for name, parts in _skipped(step).items()}
        return [
            Layer(
                name=name,
                precision=grid.precision,
                group_size=grid.group_size,
                method="rounding" if name in rounded else self._recipe.method,
                error=None if name in rounded else solution[name].error,
                skipped=skipped.get(name, []),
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


def _unfolded(step: Step) -> tuple[str, ...]:
    """The projections whose input the graph must still divide by their channel scales."""
    if isinstance(step, SharedInput):
        return step.names
    return (step.name,) if isinstance(step, BlockOutput) and not step.source else ()


def _skipped(step: Step) -> dict[str, list[SolverStep]]:
    """What the layer's shape does not allow."""
    if isinstance(step, RoutedExperts):
        shared: list[SolverStep] = ["channel_scales"]
        return {f"{step.name}.{GATE}": shared, f"{step.name}.{UP}": shared, f"{step.name}.{DOWN}": ["residual_fit"]}
    if isinstance(step, BlockOutput):
        allowed: dict[SolverStep, object] = {"scale_folding": step.source, "residual_fit": step.adds_to_residual}
        return {step.name: [part for part, is_allowed in allowed.items() if not is_allowed]}
    return {}
