"""A mixture of experts' weights, as transformers holds them: stacked, with gate and up in one tensor."""

from typing import Any

from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"


def is_experts(module: nn.Module) -> bool:
    stacked = getattr(module, "gate_up_proj", None)
    return isinstance(stacked, Tensor) and stacked.ndim == 3


def expert_weights(experts: Any) -> dict[str, Tensor]:
    """Views of shape [experts, outputs, inputs]."""
    if getattr(experts, "is_transposed", True) or experts.has_bias or not experts.is_concatenated:
        message = f"{type(experts).__name__} is not supported: its weights are transposed, interleaved or biased."
        raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, message)
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    return {GATE: gate, UP: up, DOWN: experts.down_proj}


def layer_weights(layer: nn.Module) -> dict[str, Tensor]:
    """The weight of every projection in a decoder layer, by its path there."""
    weights: dict[str, Tensor] = {}
    for path, module in layer.named_modules():
        if isinstance(module, nn.Linear):
            weights[path] = module.weight
        elif is_experts(module):
            weights |= {f"{path}.{name}": stacked for name, stacked in expert_weights(module).items()}
    return weights
