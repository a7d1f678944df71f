"""Learns a layer's structure by running its own code on a few tokens, with random numbers for each projection's output.

No weight is read, and gradients stop at every projection, so they show just what lies between two of them.
"""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.models.attention import Visibility, attention
from vlmfarm_engine.models.float_model.layer import DecoderLayer, LayerCall

PROBE_TOKENS = 6
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class SharedInput:
    """Projections that read the same tensor."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class BlockOutput:
    """A projection whose output is that of the module that it is in, as `o_proj`'s is `self_attn`'s."""

    name: str
    returns_pair: bool
    """Whether that module returns attention weights too."""
    adds_to_residual: bool
    """Whether the output reaches the residual stream unchanged, and not through a norm or a gate."""
    source: str | None
    """An earlier projection that its inputs are linear in, so that a factor on an input can be folded into a row."""
    source_rows: Tensor
    """That row, for each input. Grouped heads share rows. Without a source, each input stands for itself."""

    @property
    def block(self) -> str:
        return _parent(self.name)


@dataclass(frozen=True)
class RoutedExperts:
    name: str


Step = SharedInput | BlockOutput | RoutedExperts


@dataclass(frozen=True)
class LayerStructure:
    steps: list[Step]
    """In the order in which the layer runs them."""
    cache_shapes: list[tuple[int, int]]
    """The heads and the head size of its keys and of its values. Empty without attention."""


@dataclass
class ProbeMixer:
    """One short sequence."""

    positions: Tensor = field(default_factory=lambda: torch.arange(PROBE_TOKENS)[None])
    cache_shapes: dict[int, list[tuple[int, int]]] = field(default_factory=dict)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, sees: Visibility) -> Tensor:
        self.cache_shapes[layer] = [(part.shape[1], part.shape[3]) for part in (key, value)]
        return attention(query, key, value, scale, is_causal=True)

    def recur(self, layer: int, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        return forward(hidden)


@torch.enable_grad()
def find_structure(layer: DecoderLayer, hidden: Tensor, call: LayerCall, mixer: ProbeMixer) -> LayerStructure:
    trace = _Trace(layer, hidden, call)
    steps: list[Step] = []
    grouped: set[str] = set()
    for name, inputs in trace.inputs.items():
        readers = tuple(other for other in layer.linears if trace.inputs.get(other) is inputs)
        if name in layer.experts:
            steps.append(RoutedExperts(name))
        elif len(readers) == 1 and trace.ends_its_block(name):
            steps.append(_block_output(trace, name))
        elif name not in grouped:
            steps.append(SharedInput(readers))
            grouped.update(readers)
    return LayerStructure(steps, mixer.cache_shapes.get(layer.index, []))


class _Trace:
    """One run. `factors` multiply the outputs of some projections, which are otherwise the same in every run."""

    def __init__(
        self, layer: DecoderLayer, hidden: Tensor, call: LayerCall, factors: Mapping[str, Tensor] | None = None
    ) -> None:
        self.layer, self.hidden, self.call, self._factors = layer, hidden, call, factors or {}
        self.random = torch.Generator().manual_seed(0)
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Any] = {}
        blocks = {_parent(name) for name in layer.linears} - {f"layers.{layer.index}"}
        forwards = {name: partial(self._block, name) for name in blocks}
        forwards |= {name: partial(self._projection, name) for name in (*layer.linears, *layer.experts)}
        self.result = layer.run(hidden, call, forwards)
        stores = (own for own in call.settings.values() if isinstance(own, MutableMapping))
        self.handed_on = [tensor for store in stores for pair in store.values() for tensor in pair]
        """The keys and values that later layers share."""

    def ends_its_block(self, name: str) -> bool:
        returned = self.outputs.get(_parent(name))
        return (returned[0] if isinstance(returned, tuple) else returned) is self.outputs[name]

    def gradient(self, of: Tensor, name: str, direction: Tensor) -> Tensor:
        """With respect to a projection's output, as [tokens, outputs]."""
        found: Tensor = torch.autograd.grad(
            of, self.outputs[name], direction, retain_graph=True, materialize_grads=True
        )[0]
        return found.flatten(0, -2)

    def _block(self, name: str, module: nn.Module, *inputs: Any, **options: Any) -> Any:
        self.outputs[name] = module.__class__.forward(module, *inputs, **options)
        return self.outputs[name]

    def _projection(self, name: str, _module: nn.Module, inputs: Tensor, *_: Tensor) -> Tensor:
        width = inputs.shape[-1] if name in self.layer.experts else self.layer.shape(name)[0]
        drawn = torch.randn(*inputs.shape[:-1], width, generator=self.random, requires_grad=True)
        self.inputs[name], self.outputs[name] = inputs, drawn * self._factors.get(name, 1.0)
        output: Tensor = self.outputs[name]
        return output


def _block_output(trace: _Trace, name: str) -> BlockOutput:
    direction = torch.randn(trace.result.shape, generator=trace.random)
    reached = trace.gradient(trace.result, name, direction)
    step = BlockOutput(
        name,
        returns_pair=isinstance(trace.outputs[_parent(name)], tuple),
        adds_to_residual=reached.shape == direction.shape and torch.allclose(reached, direction),
        source=None,
        source_rows=torch.arange(trace.layer.shape(name)[1]),
    )
    order = list(trace.inputs)
    for source in reversed(order[: order.index(name)]):
        if _parent(source) == step.block and (rows := _source_rows(trace, name, source)) is not None:
            return replace(step, source=source, source_rows=rows)
    return step


def _source_rows(trace: _Trace, name: str, source: str) -> Tensor | None:
    """Gives each linear row of `source` a factor of its own, and reads from each input which factor it got."""
    inputs, rows = trace.inputs[name].detach().flatten(0, -2), _linear_rows(trace, name, source)
    if not len(rows):
        return None
    factors = torch.ones(trace.layer.shape(source)[0]).index_put((rows,), 1 + (1 + torch.arange(len(rows))) / len(rows))
    scaled = _Trace(trace.layer, trace.hidden, trace.call, {source: factors})
    ratios = (scaled.inputs[name].detach().flatten(0, -2) * inputs).sum(0) / inputs.square().sum(0)
    found = rows[((ratios - 1) * len(rows) - 1).nan_to_num().round().long().clamp(0, len(rows) - 1)]
    expected = [*(trace.inputs | {name: trace.inputs[name] * factors[found]}).values(), trace.result, *trace.handed_on]
    actual = [*scaled.inputs.values(), scaled.result, *scaled.handed_on]
    return found if all(map(partial(torch.allclose, rtol=1e-5, atol=1e-5), actual, expected, strict=False)) else None


def _linear_rows(trace: _Trace, name: str, source: str) -> Tensor:
    """If an input z is linear in the outputs y of a row, then Σ y ∂z/∂y = z (Euler), however tokens are weighted."""
    inputs, outputs = trace.inputs[name], trace.outputs[source].detach().flatten(0, -2)
    counts = []
    for _ in range(2):
        direction = inputs.detach() * (0.1 + torch.rand(inputs.shape, generator=trace.random))
        direction /= (direction * inputs.detach()).flatten(0, -2).sum(0)
        counts.append((trace.gradient(inputs, source, direction) * outputs).sum(0))
    readers = counts[0].round()
    is_linear: Tensor = (readers > 0) & ((torch.stack(counts) - readers).abs() < _TOLERANCE).all(0)
    return is_linear.nonzero()[:, 0]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
