"""Checks on the saved weights, which need no inference."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from vlmfarm_core.manifest import Check
from vlmfarm_core.spec import CODEBOOK_FORMATS, PER_CHANNEL, SOLVER_BITS, Quantization
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, model_graphs, part_name
from vlmfarm_engine.models.graphs.weights import HEAD, Weight, graph_weights
from vlmfarm_engine.stages.verify.findings import check_result

Weights = dict[str, list[Weight]]
"""By the name of their graph's file."""

_MOST_RESCALING = 10  # Channel scales and rounding change a matrix's typical weight far less than this.
_BLOCK_ROWS = 16


def read_weights(folder: Path) -> Weights:
    return {graph.name: graph_weights(core.read_model(graph)) for graph in model_graphs(folder)}


def check_precision(weights: Weights, recipe: Quantization, smallest: bool = False) -> Check:
    problems, summary = [], []
    for graph, matrices in weights.items():
        rule = partial(_language_problem, smallest=smallest) if graph == LANGUAGE_GRAPH else _other_problem
        problems += [f"{weight.name} in {graph} {problem}" for weight in matrices if (problem := rule(weight, recipe))]
        counts = Counter(weight.precision for weight in matrices)
        census = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        summary.append(f"{part_name(graph)}: {census or 'none'}")
    if recipe.weight_format not in ("fp32", "fp16") and all(
        weight.is_float or weight.name == HEAD for weight in weights[LANGUAGE_GRAPH]
    ):
        problems.append(f"every layer in {LANGUAGE_GRAPH} was left in float, so it is not {recipe.weight_format}")
    return check_result("precision", problems, f"Matrices of each part. {'; '.join(summary)}.")


def _language_problem(weight: Weight, recipe: Quantization, smallest: bool) -> str | None:
    if recipe.weight_format in ("fp32", "fp16"):
        return None if weight.is_float else f"is {weight.precision}, not {recipe.weight_format}"
    if weight.is_float:
        allowed = weight.is_adapter or recipe.backup_precision == "none" or recipe.group_size_fallback == "ignore"
        return None if allowed else f"was left in {weight.precision}"
    if weight.bits >= 8:
        return None
    asked: str = recipe.weight_format
    if recipe.method != "nncf" and (smallest or weight.bits > SOLVER_BITS[asked]):  # Our solver mixes its formats.
        asked = f"int{weight.bits}"
    if asked in CODEBOOK_FORMATS:
        asked = "cb"
    if asked == "int4":
        asked += "_sym" if recipe.sym else "_asym"
    if not weight.precision.startswith(asked):
        return f"is {weight.precision}, not {asked}"
    columns = weight.shape[1]
    bound = recipe.group_size is not None and recipe.group_size_fallback != "adjust"
    if bound and (weight.group_size or columns) != (columns if recipe.group_size == PER_CHANNEL else recipe.group_size):
        return f"has groups of {weight.group_size or columns}, not {recipe.group_size}"
    return None


def _other_problem(weight: Weight, recipe: Quantization) -> str | None:
    # NNCF leaves a table in float when the indexes into it are constants, as those of position embeddings are.
    float_allowed = recipe.weight_format in ("fp32", "fp16") or weight.consumer.get_type_name() == "Gather"
    if recipe.vision_activations and weight.bits == 8:
        return None
    if weight.precision == "int8_sym" or (weight.is_float and float_allowed):
        return None
    return f"is {weight.precision}, not int8_sym"


def check_magnitudes(weights: Weights, float_weights: Weights) -> Check:
    """Compare sizes and not values, since a solver may move channel scales between a matrix and its neighbours."""
    problems = []
    for graph, matrices in weights.items():
        originals = {(weight.name, weight.shape): weight for weight in float_weights.get(graph, [])}
        for weight in matrices:
            if problem := _magnitude_problem(weight, originals.get((weight.name, weight.shape))):
                problems.append(f"{weight.name} in {graph} {problem}")
    return check_result(
        "weights", problems, "Every scale is finite, and each matrix is about as large as the float one."
    )


def _magnitude_problem(weight: Weight, original: Weight | None) -> str | None:
    if not weight.is_float and not np.isfinite(weight.scales()).all():
        return "has scales that are not finite"
    if original is None:
        return None
    for start in (0, weight.shape[0] // 2):
        actual, expected = _magnitudes(weight, start), _magnitudes(original, start)
        if not np.isfinite(actual).all():
            return "has weights that are not finite"
        if expected.min() > np.finfo(np.float16).smallest_normal:  # An f16 scale cannot hold less.
            ratios = actual / expected
            if ratios.min() > _MOST_RESCALING or ratios.max() < 1 / _MOST_RESCALING:
                return f"has weights {ratios[0]:.3g} times the size of the float model's: its scales are wrong"
    return None


def _magnitudes(weight: Weight, start: int) -> np.ndarray:
    """A few rescaled channels move only the second figure, and weights rounded to zero only the first."""
    block = np.abs(weight.rows(start, start + _BLOCK_ROWS), dtype=np.float64)
    return np.array([np.quantile(block, 0.75, method="higher"), block.mean()])
