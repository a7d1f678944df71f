"""A mixture of experts in a form that traces: every expert takes every token, and most get a share of zero.

The CPU plug-in knows this chain of operations, and runs only the chosen experts.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.models.experts import expert_weights, is_experts
from vlmfarm_engine.system.scratch import file_backed_zeros


class DenseExperts(nn.Module):
    """Its weights are in linear modules, since the tracer would copy any others to float32."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.act_fn, self.count = experts.act_fn, experts.num_experts
        for name, weight in expert_weights(experts).items():
            if not weight.is_contiguous():
                weight = file_backed_zeros(None, *weight.shape, dtype=weight.dtype).copy_(weight)
            projection = nn.Linear(weight.shape[2], weight.shape[1], bias=False, device="meta")
            projection.weight = nn.Parameter(weight, requires_grad=False)
            self.add_module(name, projection)

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        gate, up, down = (module for module in self.children() if isinstance(module, nn.Linear))
        tokens, width = hidden.shape
        all_shares = torch.zeros(tokens, self.count).scatter_(1, chosen, shares)
        repeated = hidden.repeat(self.count, 1).view(self.count, -1, width)
        outputs: Tensor = down(self.act_fn(gate(repeated)) * up(repeated)).view(self.count, tokens, width)
        return (outputs * all_shares.transpose(0, 1).view(self.count, tokens)[..., None]).sum(0)


def make_experts_dense(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if is_experts(module):
            model.set_submodule(name, DenseExperts(module))
