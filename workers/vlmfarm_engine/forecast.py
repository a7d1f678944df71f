"""How long each stage of a job takes, from the model's config alone. Fitted to the runs in docs/benchmarks.md."""

from dataclasses import dataclass
from typing import Any, Self

from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.calibrate.effort import PROMPT_TOKENS_A_SAMPLE, effort_of

CORES = 2
_OPERATIONS_A_SECOND, _BF16_GAIN = 1.6e11, 2.2
# Configs leave out what equals the library's defaults, which are Llama-7B's.
_DEFAULT_SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000, "num_hidden_layers": 32}
# Of a usual sample. A batch of answers takes as many steps as its longest.
_QUESTION_TOKENS, _ANSWER_TOKENS, _DECODING_STEPS = 30, 300, 512
# Built-in samples join every calibration; half have a picture. The checks read five pictures, and each answer twice.
_ANCHORS, _CHECKED_PICTURES, _CHECKED_TEXT_TOKENS = 4, 5, 7000
# In operations for each weight of the language model.
_DECODING_STEP, _SOLVING_A_TOKEN, _SOLVING_AN_INPUT, _GRID_SEARCH, _BEAM, _NNCF = 50, 8, 9, 7000, 2800, 240_000


@dataclass(frozen=True)
class Sizes:
    """No part is larger than the whole, so a config that is wrong cannot keep its job from the engine's clear error."""

    width: int
    mlp: int
    parameters: int
    layer: int
    """This and the next three are numbers of weights."""
    layers: int
    head: int
    vision: int
    patches: int
    picture_tokens: int
    """Both of a usual picture, as it is served."""

    @classmethod
    def of(cls, config: dict[str, Any], weights_size: int) -> Self:
        text = config.get("text_config")
        found = text if isinstance(text, dict) else config
        width, mlp, vocabulary, depth = (_size(found, name, default) for name, default in _DEFAULT_SIZES.items())
        parameters = weights_size // (4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2)
        layer = 4 * width**2 + 3 * width * mlp
        layer, layers, head = (min(part, parameters) for part in (layer, depth * layer, width * vocabulary))
        tables = 1 if config.get("tie_word_embeddings") else 2
        vision = max(0, parameters - layers - tables * head)
        return cls(width, mlp, parameters, layer, layers, head, vision, *_picture(config))


@dataclass(frozen=True)
class Forecast:
    seconds: dict[Stage, float]
    """On `CORES` cores, with nothing to download and nothing cached."""
    pictures_share: float
    """Of `calibrate`. The float model's answers take the rest."""
    tokens: int
    """That calibration passes through the model."""


def forecast(sizes: Sizes, recipe: Quantization, has_bf16: bool = False) -> Forecast:
    effort, prompt = effort_of(recipe), sizes.picture_tokens + _QUESTION_TOKENS
    offered = min(recipe.num_samples, effort.most_samples) if recipe.needs_data else 0
    samples = min(offered, max(effort.least_samples, PROMPT_TOKENS_A_SAMPLE * offered // prompt))
    if recipe.method == "nncf":
        pictures, tokens, answering = samples, samples * prompt, 0
        solving: float = _NNCF if samples else _GRID_SEARCH
    else:
        pictures = samples + _ANCHORS // 2
        tokens = pictures * prompt + (samples + _ANCHORS) * max(_ANSWER_TOKENS, effort.answer_tokens // 2)
        answering = 2 * tokens * sizes.layers + _DECODING_STEP * _DECODING_STEPS * (sizes.layers + sizes.head)
        solving = _SOLVING_A_TOKEN * tokens / (_BF16_GAIN if has_bf16 else 1) + _SOLVING_AN_INPUT * sizes.width
        solving += _GRID_SEARCH + _BEAM * (effort.beams - 1)
    one_picture = 2 * sizes.patches * sizes.vision
    reading = pictures * one_picture / (_BF16_GAIN if has_bf16 else 1)
    # The float model's side of the checks is always in float32.
    checking = _CHECKED_PICTURES * (one_picture + 4 * prompt * sizes.layers)
    checking += (2 * _CHECKED_TEXT_TOKENS + _DECODING_STEP * _DECODING_STEPS) * (sizes.layers + sizes.head)
    billions = sizes.parameters / 1e9
    seconds: dict[Stage, float] = {
        "fetch": 6 + 1.5 * billions,
        "export": 12 + 3 * billions,
        "calibrate": (reading + answering) / _OPERATIONS_A_SECOND,
        "compress": solving * sizes.layers / _OPERATIONS_A_SECOND,
        "page": 1,
        "verify": 15 + checking * (1.25 if has_bf16 else 2) / _OPERATIONS_A_SECOND,
        "publish": 1 + billions,
    }
    return Forecast(seconds, reading / max(1, reading + answering), tokens)


def _picture(config: dict[str, Any]) -> tuple[int, int]:
    """Its patches and its tokens. The processor decides, but the config tells how the model cuts pictures."""
    vision = config.get("vision_config")
    vision = vision if isinstance(vision, dict) else {}
    side = min(64, _size(vision, "image_size", 336) // _size(vision, "patch_size", 14))
    if "scale_factor" in config:  # Up to 16 tiles and an overview, with their patches merged.
        return 13 * side**2, 13 * side**2 // _size(config, "scale_factor", 1) ** 2
    if "query_num" in config:  # Slices, each resampled to a few tokens.
        return 7000, 7 * min(256, _size(config, "query_num", 64))
    if "spatial_merge_size" in vision:  # The picture at its own size, here a megapixel.
        return 5000, 5000 // _size(vision, "spatial_merge_size", 2) ** 2
    patches = side**2 * (4 if "image_grid_pinpoints" in config else 1)
    return patches, patches


def _size(config: dict[str, Any], name: str, default: int) -> int:
    return size if isinstance(size := config.get(name), int) and 0 < size < 2**24 else default
