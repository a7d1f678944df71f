"""The one cost model: a job's time, memory and disk, and how much checking it can afford.

It needs only the model's config, so the API can use it. The constants are fitted to the runs in docs/benchmarks.md,
and a farm corrects the times from its own recorded ones.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from vlmfarm_core.manifest import StageTimings
from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.batching import KV_CACHE_BYTES
from vlmfarm_engine.models.graphs.files import MOST_FLOAT_BYTES
from vlmfarm_engine.pipeline.model_sizes import ModelSizes
from vlmfarm_engine.stages.calibrate.effort import PROMPT_TOKENS_A_SAMPLE, effort_of
from vlmfarm_engine.stages.verify.budget import LONG_TOKENS, CheckBudget
from vlmfarm_engine.system.hardware import Cpu

# Work is counted in floating-point operations. A token costs 2 for each weight that it passes.
_CORE_OPERATIONS_A_SECOND, _BF16_GAIN = 1.5e11, 2.2
# Of a usual sample. A batch of answers takes as many steps as its longest.
_QUESTION_TOKENS, _ANSWER_TOKENS, _DECODING_STEPS = 30, 300, 512
# Built-in samples join every calibration, and half of them have a picture.
_ANCHORS = 4
# What the checks read with each of the two models, and the gate's own small photo.
_CHECKED_PICTURES, _CHECKED_TEXT_TOKENS, _GATE_PATCHES = 5, 7000, 1024
# The checks are reduced if one pass over their text takes each core more operations than this.
_REDUCED_CHECK_OPERATIONS = 2.64e13
# The gate gets a second long prompt if it takes no more operations than this.
_SECOND_PROMPT_OPERATIONS = 1e11
# In operations for each weight of the language model.
_DECODING_STEP, _SOLVING_A_TOKEN, _SOLVING_AN_INPUT, _GRID_SEARCH, _BEAM, _NNCF = 50, 14, 16, 12_000, 5000, 450_000
_LIBRARIES_MEMORY = 2e9


@dataclass(frozen=True)
class CostModel:
    sizes: ModelSizes
    recipe: Quantization
    cpu: Cpu

    def seconds(self, factors: Mapping[Stage, float] | None = None) -> dict[Stage, float]:
        """With nothing to download and nothing cached. `factors` are from `correction_factors`."""
        billions = self.sizes.parameters / 1e9
        seconds: dict[Stage, float] = {
            "fetch": 6 + 1.5 * billions,
            "export": 12 + 3 * billions,
            "calibrate": self._seconds_for(self._embedding_work + self._answering_work),
            "compress": self._seconds_for(self._solving_work),
            "page": 1,
            "verify": 15 + self._seconds_for(self._checking_work),
            "publish": 1 + billions,
        }
        return {stage: own * (factors or {}).get(stage, 1) for stage, own in seconds.items()}

    @property
    def pictures_share(self) -> float:
        """The vision tower's share of `calibrate`. The float model's answers take the rest."""
        return self._embedding_work / max(1, self._embedding_work + self._answering_work)

    @property
    def check_budget(self) -> CheckBudget:
        """A long prompt has a picture, unless that costs about as much as all its tokens. A tiny model gets both."""
        token = 2 * self.sizes.decoder_weights
        is_reduced = _CHECKED_TEXT_TOKENS * token / self.cpu.cores > _REDUCED_CHECK_OPERATIONS
        text, picture = LONG_TOKENS * token, 2 * _GATE_PATCHES * self.sizes.vision_weights
        if text + picture <= _SECOND_PROMPT_OPERATIONS:
            return CheckBudget(is_reduced, (0, 1))
        return CheckBudget(is_reduced, (1,) if is_reduced or picture < text / 2 else (0,))

    @property
    def memory(self) -> int:
        """Bytes. The solver holds one layer and its Hessians. The checks hold the whole model, at worst in int8.

        A small model also runs in float in OpenVINO. Either way, a batch of answers has its KV cache, in 8 bits.
        """
        sizes = self.sizes
        served = max(1.1 * sizes.parameters, sizes.stored_bytes if sizes.stored_bytes <= MOST_FLOAT_BYTES else 0)
        served += min(KV_CACHE_BYTES, sizes.cached_values * effort_of(self.recipe).answers * self._calibration_tokens)
        peak = max(6 * (sizes.layer_weights + self._hessian_entries), served)
        nncf = 2.5 * sizes.parameters if self.recipe.method == "nncf" else 0
        return int(_LIBRARIES_MEMORY + 2 * sizes.head_weights + peak + nncf)

    @property
    def disk(self) -> int:
        """Bytes."""
        sizes = self.sizes
        export = max(sizes.stored_bytes, 2 * sizes.parameters)
        # The compressed model is there three times over: as saved layers, in the cache and in the bundle.
        compressed = 2 * sizes.parameters
        if export > MOST_FLOAT_BYTES:  # The int8 copy that answers, and the float model's KV cache.
            compressed += sizes.parameters + KV_CACHE_BYTES
        # In float32: the embeddings, the solver's two streams, and the inputs of the widest projection.
        activations = 4 * self._calibration_tokens * min(3 * sizes.width + sizes.mlp_width, 2**16)
        return sizes.stored_bytes + export + compressed + 4 * self._hessian_entries + activations

    def _seconds_for(self, operations: float) -> float:
        return operations / (_CORE_OPERATIONS_A_SECOND * self.cpu.cores)

    @property
    def _bf16_gain(self) -> float:
        return _BF16_GAIN if self.cpu.has_bf16 else 1

    @property
    def _hessian_entries(self) -> int:
        return min(3 * self.sizes.width**2 + self.sizes.mlp_width**2, 3 * self.sizes.layer_weights)

    @property
    def _prompt_tokens(self) -> int:
        return self.sizes.picture.tokens + _QUESTION_TOKENS

    @property
    def _picture_work(self) -> int:
        return 2 * self.sizes.picture.patches * self.sizes.vision_weights

    @property
    def _decoding_work(self) -> int:
        return _DECODING_STEP * _DECODING_STEPS * (self.sizes.decoder_weights + self.sizes.head_weights)

    @cached_property
    def _samples(self) -> int:
        effort = effort_of(self.recipe)
        offered = min(self.recipe.num_samples, effort.most_samples) if self.recipe.needs_data else 0
        return min(offered, max(effort.least_samples, PROMPT_TOKENS_A_SAMPLE * offered // self._prompt_tokens))

    @property
    def _pictures(self) -> int:
        return self._samples if self.recipe.method == "nncf" else self._samples + _ANCHORS // 2

    @property
    def _calibration_tokens(self) -> int:
        answer = 0 if self.recipe.method == "nncf" else max(_ANSWER_TOKENS, effort_of(self.recipe).answer_tokens // 2)
        return self._pictures * self._prompt_tokens + (self._samples + _ANCHORS) * answer

    @property
    def _embedding_work(self) -> float:
        return self._pictures * self._picture_work / self._bf16_gain

    @property
    def _answering_work(self) -> float:
        if self.recipe.method == "nncf":
            return 0
        return 2 * self._calibration_tokens * self.sizes.decoder_weights + self._decoding_work

    @property
    def _solving_work(self) -> float:
        if self.recipe.method == "nncf":
            return (_NNCF if self._samples else _GRID_SEARCH) * self.sizes.decoder_weights
        moments = _SOLVING_A_TOKEN * self._calibration_tokens / self._bf16_gain
        rounding = _SOLVING_AN_INPUT * self.sizes.width + _GRID_SEARCH + _BEAM * (effort_of(self.recipe).beams - 1)
        return (moments + rounding) * self.sizes.decoder_weights

    @property
    def _checking_work(self) -> float:
        sizes = self.sizes
        pictures = _CHECKED_PICTURES * (self._picture_work + 4 * self._prompt_tokens * sizes.decoder_weights)
        text = 2 * _CHECKED_TEXT_TOKENS * (sizes.decoder_weights + sizes.head_weights)
        # The float model's side is always in float32, and the bundle's is served in bf16 where the CPU has it.
        return (pictures + text + self._decoding_work) * (1.25 if self.cpu.has_bf16 else 2)


def correction_factors(history: Sequence[StageTimings]) -> dict[Stage, float]:
    """For each stage, the median of real over expected seconds. The model's own 1 counts as one more job.

    A median, because a stage that was cached, or repeated for a repair, is far off and says little of the next job.
    """

    def ratios(stage: Stage) -> list[float]:
        timed = (job for job in history if job.expected_timings.get(stage) and stage in job.timings)
        return [job.timings[stage] / job.expected_timings[stage] for job in timed]

    return {stage: statistics.median([1.0, *ratios(stage)]) for stage in get_args(Stage)}
