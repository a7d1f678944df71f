"""Merges a PEFT LoRA adapter into a model's tensors, so that they compute what the model with its adapter does.

    LoRA     W + (alpha / r) B A           Hu et al., arXiv:2106.09685
    rsLoRA   W + (alpha / √r) B A          Kalajdzievski, arXiv:2312.03732
    DoRA     m · V / ‖V‖, with V as above  Liu et al., arXiv:2402.09353

`peft` itself would hold the whole model in memory. The tests hold the results equal to it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.weights import refuse_empty
from vlmfarm_engine.system.errors import wrap_errors
from vlmfarm_storage.sources.fine_tunes import ADAPTER_CONFIG

_UNMERGEABLE = ("layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora", "use_bdlora")
# Any other `*_config` turns on a variant of LoRA that computes something else.
_HARMLESS_CONFIGS = ("eva_config", "runtime_config", "velora_config")
# These starts change the base weights, and the adapter holds only the difference from the changed ones.
_REBASING_INITS = ("pissa", "corda", "olora", "loftq", "astra", "lora_ga")
_PART = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_WRAPPER = re.compile(r"\.(?:token_adapter\.)?(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")
_BLOCK = 2**24
"""Weights that are in float32 at a time."""

Rename = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


@dataclass
class Change:
    """All that an adapter does to one tensor, in the order in which it is applied."""

    replacement: Tensor | None = None
    rows: tuple[list[int], Tensor] | None = None
    """The indexes and values of trained token embeddings."""
    left: Tensor | None = None
    right: Tensor | None = None
    """The tensor grows by `scale * left @ right`, with [rows, r] and [r, the rest]."""
    scale: float = 1.0
    magnitude: Tensor | None = None
    is_embedding: bool = False

    def shape(self, base: Tensor) -> tuple[int, ...]:
        rows, *rest = (base if self.replacement is None else self.replacement).shape or (1,)
        return max(rows, max(self.rows[0]) + 1 if self.rows else 0), *rest

    def apply(self, base: Tensor) -> Tensor:
        start = base if self.replacement is None else self.replacement
        merged = base.new_zeros(self.shape(base))
        merged[: len(start)] = start
        if self.rows:
            merged[self.rows[0]] = self.rows[1].to(base.dtype)
        if self.left is None or self.right is None:
            return merged
        flat, right = merged.view(len(merged), -1), self.right.float()
        # An embedding's DoRA norm runs down its columns, so it needs all rows at once.
        step = len(flat) if self.is_embedding and self.magnitude is not None else max(1, _BLOCK // flat.shape[1])
        for first in range(0, len(flat), step):
            rows = slice(first, first + step)
            block = torch.addmm(flat[rows].float(), self.left[rows].float(), right, alpha=self.scale)
            if self.magnitude is not None:
                magnitude = self.magnitude.view(1, -1) if self.is_embedding else self.magnitude.view(-1, 1)[rows]
                block *= magnitude / block.norm(dim=int(not self.is_embedding), keepdim=True)
            flat[rows] = block
        return merged


def check_adapter_config(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise _unmergeable(f"its peft_type is {kind!r:.60}, not LORA")
    for key, value in config.items():
        if value and (key in _UNMERGEABLE or (key.endswith("_config") and key not in _HARMLESS_CONFIGS)):
            raise _unmergeable(f"it uses {key}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_REBASING_INITS):
        raise _unmergeable(f"init_lora_weights {start!r:.60} changed the base weights that it was trained on")


def plan_changes(
    config: Mapping[str, Any],
    adapter: Mapping[str, Tensor],
    base: Mapping[str, Tensor],
    rename: Rename,
    tied: Mapping[str, str],
) -> dict[str, Change]:
    """By the names in `base`, to which `rename` leads from the adapter's. Reads shapes only, so meta tensors do."""
    check_adapter_config(config)
    refuse_empty(adapter, "The adapter")
    changes: dict[str, Change] = defaultdict(Change)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    own_copies = set()

    def target(name: str) -> str:
        (current,) = rename({name: torch.empty(0)})
        if current not in base:
            raise _misfit(f"the base model has no {name}")
        return current

    for key, tensor in adapter.items():
        name = key.removeprefix("base_model.model.")
        if found := _PART.fullmatch(name):
            modules[found["module"]][found["part"] + (found["bias"] or "")] = tensor
        elif ".original_module." not in name:
            changes[current := target(name := _WRAPPER.sub("", name))].replacement = tensor
            if any(name.rpartition(".")[0].endswith(saved) for saved in config.get("modules_to_save") or ()):
                own_copies.add(current)
    for module, parts in modules.items():
        change = changes[target(f"{module}.weight")]
        if "trainable_tokens_delta" in parts:
            change.rows = _token_indexes(config, module), parts.pop("trainable_tokens_delta")
        if parts:
            _plan_lora(change, module, parts, config)
        if (bias := parts.get("lora_B.bias")) is not None:
            on_bias = changes[target(f"{module}.bias")]
            on_bias.left, on_bias.right, on_bias.scale = bias[:, None], torch.ones(1, 1), change.scale

    # Tied tensors are one tensor in training, unless `modules_to_save` has given one of them a copy of its own.
    for one, other in [*tied.items(), *((other, one) for one, other in tied.items())]:
        if one in changes and other in base:
            is_shared = one not in own_copies or config.get("ensure_weight_tying")
            if is_shared and changes[one].replacement is not None and changes[other].replacement is None:
                changes[other].replacement = changes[one].replacement
            if changes[one].rows and not changes[other].rows:
                changes[other].rows = changes[one].rows
    for name, change in changes.items():
        _check_shapes(name, change, base[name])
    return dict(changes)


def _plan_lora(change: Change, module: str, parts: dict[str, Tensor], config: Mapping[str, Any]) -> None:
    change.is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
    names = ["lora_embedding_A", "lora_embedding_B"] if change.is_embedding else ["lora_A", "lora_B"]
    names += ["lora_magnitude_vector"] * bool(config.get("use_dora"))
    if missing := [name for name in names if name not in parts]:
        raise _misfit(f"it lacks {module}.{missing[0]}")
    if parts[names[0]].ndim < 2 or parts[names[1]].ndim < 2:
        raise _misfit(f"the factors of {module} are no matrices")
    down, up = parts[names[0]].flatten(1), parts[names[1]].flatten(1)
    change.left, change.right = (down.T, up.T) if change.is_embedding else (up, down)
    change.magnitude = parts.get("lora_magnitude_vector")
    with wrap_errors(f"Cannot use {ADAPTER_CONFIG}"):
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module)]
        alpha = float(alphas[0] if alphas else config.get("lora_alpha", 8))
    change.scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))


def _token_indexes(config: Mapping[str, Any], module: str) -> list[int]:
    indexes = config.get("trainable_token_indices")
    if isinstance(indexes, dict):
        indexes = next(
            (own for name, own in indexes.items() if module.endswith(name)), next(iter(indexes.values()), None)
        )
    if not (isinstance(indexes, list) and indexes and all(isinstance(index, int) and index >= 0 for index in indexes)):
        raise _misfit(f"trainable_token_indices does not say which tokens of {module} were trained")
    return indexes


def _check_shapes(name: str, change: Change, base: Tensor) -> None:
    rows, *rest = change.shape(base)
    known = len(base if change.replacement is None else change.replacement)
    fits = tuple(rest) == base.shape[1:]
    if change.rows:
        indexes, values = change.rows
        fits &= values.shape == (len(indexes), *rest) and rows - known == len({i for i in indexes if i >= known})
    if change.left is not None and change.right is not None:
        fits &= change.left.shape == (rows, len(change.right)) and change.right.shape[1] == math.prod(rest)
    if change.magnitude is not None:
        fits &= change.magnitude.numel() == (math.prod(rest) if change.is_embedding else rows)
    if not fits:
        raise _misfit(f"its tensors for {name} have other shapes than the base model's {tuple(base.shape)}")


def _unmergeable(cause: str) -> VlmfarmError:
    message = f"The adapter cannot be merged here: {cause}. Merge it with PEFT's merge_and_unload(), and save that."
    return VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, message)


def _misfit(cause: str) -> VlmfarmError:
    return VlmfarmError(ErrorCode.INVALID_MODEL, f"The adapter does not fit its base model: {cause}.")
