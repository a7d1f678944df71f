"""Makes a model compute in float32 without a float32 copy of its large weights."""

from functools import partial

import torch
from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.experts import is_experts
from vlmfarm_engine.models.matmul import linear

# Position tables are read as whole weights too, so they are converted; only a vocabulary is larger than this.
_SMALL_TABLE = 2**24


def compute_in_float32(model: nn.Module) -> nn.Module:
    model.requires_grad_(False).eval()
    for name, module in model.named_modules():
        # A patch embedding is converted, since some vision towers round the pixels to its type.
        if type(module) is nn.Linear and "patch_embed" not in name:
            module.forward = partial(linear, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding) and module.weight.numel() > _SMALL_TABLE:
            module.register_forward_hook(_upcast_output)
        elif not is_experts(module):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
    return model


def refuse_non_finite(model: nn.Module) -> None:
    for name, tensor in model.named_parameters():
        # NaN and infinity both reach the extremes, which need no mask of the tensor's size.
        if tensor.numel() and not torch.stack(torch.aminmax(tensor)).isfinite().all():
            raise VlmfarmError(ErrorCode.INVALID_MODEL, f"The source's tensor {name} holds NaN or infinite values.")


def _upcast_output(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.float()
