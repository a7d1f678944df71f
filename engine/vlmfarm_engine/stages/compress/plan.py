"""Which grid each projection of the language model gets."""

from collections.abc import Collection

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import CODEBOOK_FORMATS, FIXED_GROUP_SIZES, GROUP_SIZES, PER_CHANNEL, SOLVER_BITS, Quantization
from vlmfarm_engine.stages.compress.solver.quantized import Grid

Plan = dict[str, Grid]

_DEFAULT_GROUP_SIZES = FIXED_GROUP_SIZES | dict.fromkeys(CODEBOOK_FORMATS, PER_CHANNEL) | {"int3": 64, "int2": 64}
_GATE_NARROWNESS = 16


def backup_grid(recipe: Quantization) -> Grid:
    return Grid(8, None, symmetric=recipe.backup_precision == "int8_sym")


def largest_group_size(recipe: Quantization) -> int:
    return recipe.group_size or _DEFAULT_GROUP_SIZES.get(recipe.weight_format, GROUP_SIZES[0])


def first_grid(rows: int, columns: int, recipe: Quantization) -> Grid:
    """The recipe's own. A projection with very few outputs is a router or a gate: it is small, and steers much."""
    bits = SOLVER_BITS[recipe.weight_format]
    if rows * _GATE_NARROWNESS <= columns:
        return backup_grid(recipe)
    if recipe.group_size == PER_CHANNEL:
        return Grid(bits, None, recipe.sym)
    largest = largest_group_size(recipe)
    for size in (largest, *(size for size in GROUP_SIZES if size < largest)):
        if columns % size == 0:
            return Grid(bits, size, recipe.sym)
    return backup_grid(recipe)


def check_group_size(widths: Collection[int], recipe: Quantization) -> None:
    if cause := recipe.why_groups_misfit(widths):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, cause)
