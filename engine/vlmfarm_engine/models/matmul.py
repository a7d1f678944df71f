"""The large matmuls: in float32, or on bf16 operands with float32 sums."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from vlmfarm_engine.compat.torch import bf16_matmul_mode, onednn_linear

# A float32 copy of this many weights stays in the last-level cache.
_TILE = 4 * 2**20

_in_bf16 = ContextVar("in_bf16", default=False)


@contextmanager
def bf16_matmuls(enabled: bool) -> Iterator[None]:
    """Holds for this thread only."""
    token = _in_bf16.set(enabled)
    try:
        yield
    finally:
        _in_bf16.reset(token)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_bf16() -> bool:
    return _in_bf16.get()


def matmul(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right` in float32, added in place to `add_to` if that is given."""
    with bf16_matmul_mode() if in_bf16() else nullcontext():
        return left @ right if add_to is None else add_to.addmm_(left, right)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer in float32 whose weight stays in its stored type, and so in its file. The weight is frozen."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = _FrozenLinear.apply(rows, weight) if rows.requires_grad else _times_transposed(rows, weight)
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], len(weight))


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return _times_transposed(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _times_transposed(gradient, context.weight.T), None


def _times_transposed(rows: Tensor, weight: Tensor) -> Tensor:
    # bf16 sums are rounded once, at the end.
    rows = rows.to(torch.bfloat16 if in_bf16() else torch.float32)
    tiles = weight.split(max(1, _TILE // weight.shape[1]))
    parts = [rows @ tile.bfloat16().T if in_bf16() else onednn_linear(rows, tile.float()) for tile in tiles]
    return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).float()
