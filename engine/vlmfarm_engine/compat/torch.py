"""Private operators and process-wide switches of PyTorch."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from vlmfarm_engine.compat.patching import replaced


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for two matrices of one type. It has no gradient.

    Reason: PyTorch gives float32 matmuls to MKL, which on AMD CPUs runs at half of oneDNN's speed.
    """
    if not (torch.backends.mkldnn.is_available() and rows.numel()):
        return rows @ weight.T
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, None, "none", [], "")
    return product


def bf16_matmul_mode() -> AbstractContextManager[None]:
    """Lets oneDNN multiply float32 matrices with bf16 instructions, while it still sums in float32.

    Reason: a matmul of bf16 tensors rounds its sums to bf16, which is too coarse for a Hessian. PyTorch offers the
    mixed mode on a CPU only as a setting of the whole process.
    """
    return replaced(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")  # type: ignore[attr-defined]
