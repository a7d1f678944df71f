"""Which grid each projection of the language model gets."""

from typing import Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import PER_CHANNEL, SOLVER_BITS, Quantization
from vlmfarm_engine.stages.compress.solver.quantized import Grid

Plan = dict[str, Grid]

GROUP_SIZES = (128, 64, 32, 16)


def backup_grid(recipe: Quantization) -> Grid:
    return Grid(8, None, symmetric=recipe.backup_precision == "int8_sym")


def first_grid(columns: int, recipe: Quantization) -> Grid:
    """The recipe's own, for a projection with this many inputs."""
    bits = SOLVER_BITS[recipe.weight_format]
    if recipe.group_size == PER_CHANNEL:
        return Grid(bits, None, recipe.sym)
    largest = recipe.group_size or (128 if bits == 4 else 64)
    for size in (largest, *(size for size in GROUP_SIZES if size < largest)):
        if columns % size == 0:
            return Grid(bits, size, recipe.sym)
    return backup_grid(recipe)


def check_group_size(text_config: Any, recipe: Quantization) -> None:
    """Refuse, from the config alone, a group size that some projection cannot take."""
    if recipe.group_size in (None, PER_CHANNEL) or recipe.group_size_fallback in ("adjust", "ignore"):
        return
    heads = text_config.num_attention_heads
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
    widths = sorted({text_config.hidden_size, heads * head_size, text_config.intermediate_size})
    if misfits := [width for width in widths if width % recipe.group_size]:
        fitting = [str(size) for size in GROUP_SIZES if not any(width % size for width in widths)]
        raise VlmfarmError(
            ErrorCode.INVALID_REQUEST,
            f"A group size of {recipe.group_size} does not divide the language model's layers that are "
            f"{' and '.join(map(str, misfits))} wide. Sizes that fit: {', '.join([*fitting, '-1 (per channel)'])}. "
            "Or give no group size, and each layer gets the largest that fits it.",
        )
