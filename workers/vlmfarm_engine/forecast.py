"""How long each stage of a job takes, from the model's config alone. Fitted to the runs in docs/benchmarks.md."""

from dataclasses import dataclass
from typing import Any, Self

from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.calibrate.effort import effort_of

CORES = 2
_OPERATIONS_A_SECOND = 1.2e11
# Configs leave out what equals the library's defaults, which are Llama-7B's.
_DEFAULT_SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000, "num_hidden_layers": 32}
_PROMPT_TOKENS, _PATCHES, _CHECKED_TOKENS = 120, 1200, 5500
# In operations for each weight of the language model.
_DECODING_STEP, _SOLVING_A_TOKEN, _SOLVING_AN_INPUT, _GRID_SEARCH, _BEAM, _NNCF = 30, 5, 3, 7000, 2800, 240_000


@dataclass(frozen=True)
class Sizes:
    """No part is larger than the whole, so a config that is wrong cannot keep its job from the engine's clear error."""

    width: int
    mlp: int
    parameters: int
    layer: int
    """This and the rest are numbers of weights."""
    layers: int
    head: int

    @classmethod
    def of(cls, config: dict[str, Any], weights_size: int) -> Self:
        text = config.get("text_config")
        found = text if isinstance(text, dict) else config
        width, mlp, vocabulary, depth = (
            size if isinstance(size := found.get(name), int) and 0 < size < 2**24 else default
            for name, default in _DEFAULT_SIZES.items()
        )
        parameters = weights_size // (4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2)
        layer = 4 * width**2 + 3 * width * mlp
        parts = (min(part, parameters) for part in (layer, depth * layer, width * vocabulary))
        return cls(width, mlp, parameters, *parts)

    @property
    def vision(self) -> int:
        return max(0, self.parameters - self.layers - 2 * self.head)


@dataclass(frozen=True)
class Forecast:
    seconds: dict[Stage, float]
    """On `CORES` cores with AVX2, with nothing to download and nothing cached."""
    pictures_share: float
    """Of `calibrate`. The float model's answers take the rest."""


def forecast(sizes: Sizes, recipe: Quantization) -> Forecast:
    effort = effort_of(recipe)
    samples = min(recipe.num_samples, effort.most_samples) if recipe.needs_data else 0
    tokens = samples * (_PROMPT_TOKENS + effort.answers * 200)
    pictures = 2 * samples * _PATCHES * sizes.vision
    if recipe.method == "nncf":
        answers, solving = 0, _NNCF if samples else _GRID_SEARCH
    else:
        answers = (2 * tokens + _DECODING_STEP * 200) * sizes.layers
        solving = (
            _SOLVING_A_TOKEN * tokens + _SOLVING_AN_INPUT * sizes.width + _GRID_SEARCH + _BEAM * (effort.beams - 1)
        )
    billions = sizes.parameters / 1e9
    seconds: dict[Stage, float] = {
        "fetch": 7 + 1.5 * billions,
        "export": 12 + 3 * billions,
        "calibrate": (pictures + answers) / _OPERATIONS_A_SECOND,
        "compress": solving * sizes.layers / _OPERATIONS_A_SECOND,
        "page": 1,
        "verify": 35 + 2 * _CHECKED_TOKENS * sizes.layers / _OPERATIONS_A_SECOND,
        "publish": 1 + billions,
    }
    return Forecast(seconds, pictures / max(1, pictures + answers))
