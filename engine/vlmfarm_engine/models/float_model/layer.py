"""One decoder layer. It runs its own code, on weights that can be swapped and up to any of its projections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.compat.transformers import with_forwards
from vlmfarm_engine.models.attention import Visibility
from vlmfarm_engine.models.experts import DOWN, GATE, UP, is_experts, layer_weights
from vlmfarm_engine.models.matmul import linear

ATTENTION = "vlmfarm"
ADDED = "added_to_output"

Forwards = Mapping[str, Callable[..., Any]]
"""By a module's full name, what runs in its place. Each is given the module first."""


class TokenMixer(Protocol):
    """Knows which of the tokens in a row belong to one sequence, and what came before them."""

    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, sees: Visibility) -> Tensor:
        """Takes and gives [1, heads, tokens, head size]."""

    def recur(self, layer: int, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Runs a module that carries a state from token to token, as linear attention does."""


@dataclass(frozen=True)
class LayerCall:
    """What the model passes a layer besides the residual stream."""

    mixer: TokenMixer
    settings: dict[str, Any]
    inputs: dict[str, Tensor]
    """The arguments that have values of this layer's own for each token. `ADDED` is added to the layer's output."""


class _ReachedError(Exception):
    pass


@dataclass(frozen=True)
class DecoderLayer:
    """Projections and modules go by their full names, such as `layers.3.mlp.up_proj`."""

    index: int
    module: nn.Module
    sees_whole_pictures: bool
    weights: Mapping[str, Tensor]
    """As stored: [outputs, inputs], or [experts, outputs, inputs]."""
    experts: tuple[str, ...]
    recurrent: tuple[str, ...]
    replaced: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    """Weights to use in place of the layer's own. Each is made only if it is needed."""
    observe: Callable[[str, Tensor, slice], None] = lambda name, output, rows: None
    """Sees each projection's output, and which of its rows made it."""

    @classmethod
    def of(cls, index: int, module: nn.Module, sees_whole_pictures: bool) -> Self:
        parts = dict(module.named_modules(prefix=f"layers.{index}"))
        return cls(
            index,
            module,
            sees_whole_pictures,
            weights={f"layers.{index}.{path}": weight for path, weight in layer_weights(module).items()},
            experts=tuple(name for name, part in parts.items() if is_experts(part)),
            # Linear attention and state-space modules all start with a short convolution over the tokens.
            recurrent=tuple(name.rpartition(".")[0] for name, part in parts.items() if isinstance(part, nn.Conv1d)),
        )

    @property
    def linears(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight.ndim == 2]

    def shape(self, name: str) -> tuple[int, int]:
        """Outputs and inputs. Experts count as one matrix, each below the last."""
        weight = self.weights[name]
        return weight.shape[:-1].numel(), weight.shape[-1]

    def part(self, name: str) -> Any:
        return self.module.get_submodule(self._path(name))

    def project(self, name: str, inputs: Tensor, expert: int | None = None) -> Tensor:
        weight = self.replaced[name]().view_as(self.weights[name]) if name in self.replaced else self.weights[name]
        output = linear(inputs, weight, self.part(name).bias) if expert is None else linear(inputs, weight[expert])
        first = (expert or 0) * output.shape[-1]
        self.observe(name, output, slice(first, first + output.shape[-1]))
        return output

    def run(self, hidden: Tensor, call: LayerCall, forwards: Forwards | None = None) -> Tensor:
        """Takes and gives the residual stream, [tokens, width]."""

        def recur(module: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
            return call.mixer.recur(self.index, partial(module.__class__.forward, module), hidden_states)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            return call.mixer.attend(self.index, query, key, value, scale, Visibility(window, self.sees_whole_pictures))

        own: dict[str, Callable[..., Any]] = dict.fromkeys(self.recurrent, recur)
        own |= {name: partial(self._run_linear, name) for name in self.linears}
        own |= {name: partial(self._run_experts, name) for name in self.experts}
        module = with_forwards(
            self.module, {self._path(name): run for name, run in {**own, **(forwards or {})}.items()}
        )
        inputs = dict(call.inputs)
        added = inputs.pop(ADDED, None)
        output: Tensor = module.forward(hidden[None], **call.settings, **inputs, attend=attend)[0]
        return output if added is None else output + added

    def inputs_of(self, name: str, hidden: Tensor, call: LayerCall, forwards: Forwards) -> tuple[Tensor, ...]:
        """The arguments of this projection or of these experts. Nothing after them runs."""

        def stop(_module: nn.Module, *inputs: Tensor) -> None:
            raise _ReachedError(*inputs)

        try:
            self.run(hidden, call, {**forwards, name: stop})
        except _ReachedError as reached:
            return reached.args
        raise LookupError(f"{name} did not run")

    def _path(self, name: str) -> str:
        return name.removeprefix(f"layers.{self.index}.")

    def _run_linear(self, name: str, _module: nn.Module, inputs: Tensor) -> Tensor:
        return self.project(name, inputs)

    def _run_experts(self, name: str, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` and `shares` are [tokens, experts per token]."""
        output = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate, up = (self.project(f"{name}.{part}", hidden[tokens], expert) for part in (GATE, UP))
            written = self.project(f"{name}.{DOWN}", module.act_fn(gate) * up, expert)
            output.index_add_(0, tokens, written * shares[tokens, ranks, None])
        return output


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        message = f"{type(module).__name__} is not supported: it caps its attention scores or has attention sinks."
        raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, message)
    return options["attend"](query, key, value, options["scaling"], options.get("sliding_window")).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)
