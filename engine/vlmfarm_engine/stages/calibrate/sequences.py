"""The calibration sequences: each prompt, followed by the float model's own answers."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.float_model.batch import Batch
from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.generation import generate
from vlmfarm_engine.models.graphs.compiled import thread_settings
from vlmfarm_engine.models.prompt import ANSWER_TOKENS, Prompt
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_stepper import PagedStepper
from vlmfarm_engine.samples.sample import samples_digest
from vlmfarm_engine.stages.calibrate.choice import CalibrationSet
from vlmfarm_engine.stages.calibrate.effort import Effort
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.errors import error_tail
from vlmfarm_engine.system.versions import code_version

_TEMPERATURE = 0.8
_FILE = "answers.json"
# Every prompt starts alike, and nothing is predicted at image tokens.
_OPENING_TOKENS, _MINOR_WEIGHT = 5, 0.3


@dataclass(frozen=True)
class Sequences:
    model: FloatModel
    chosen: CalibrationSet
    prompts: Sequence[Prompt]
    answers: list[list[list[int]]]
    """The tokens of each answer to each prompt."""
    tokens: int

    @property
    def key(self) -> str:
        """Names the model and all that it is calibrated on."""
        digests = samples_digest(self.chosen.own), samples_digest(self.chosen.anchors)
        return content_key(self.model.key, digests, self.answers)

    def batches(self) -> Iterator[tuple[Batch, bool]]:
        """Each with whether it is held out."""
        for is_held_out in (False, True):
            indexes = [index for index in range(len(self.prompts)) if self.chosen.is_held_out(index) == is_held_out]
            prompts, answers = [self.prompts[index] for index in indexes], [self.answers[index] for index in indexes]
            yield from ((batch, is_held_out) for batch in self.model.batches(prompts, answers))


def sample_sequences(
    model: FloatModel,
    graph_dir: Path,
    family: Family,
    chosen: CalibrationSet,
    prompts: Sequence[Prompt],
    effort: Effort,
    cache: Cache,
    on_progress: Callable[[float], None],
) -> Sequences:
    """The answers are drawn from the model's language graph in `graph_dir`, which decodes faster than PyTorch."""

    def draw(folder: Path) -> None:
        settings = thread_settings() | {"KV_CACHE_PRECISION": "u8"}
        stepper = PagedStepper(converted_decoder(family, settings, graph_dir), model.decoder.look_up)
        limits = [min(ANSWER_TOKENS, model.context_length - len(prompt)) for prompt in prompts]
        drawn = generate(stepper, prompts, limits, model.decoder.end_tokens, effort.answers, _TEMPERATURE, on_progress)
        (folder / _FILE).write_text(json.dumps(drawn))

    key = content_key(code_version(__name__), model.key, [prompt.digest() for prompt in prompts], effort.answers)
    try:
        drawn = json.loads((cache.entry("answers", key, draw) / _FILE).read_bytes())
    except RuntimeError as error:
        message = f"OpenVINO cannot run the exported language model: {error_tail(error)}"
        raise VlmfarmError(ErrorCode.EXPORT_FAILED, message) from error
    starts = range(0, len(drawn), effort.answers)
    answers = [_kept(drawn[start : start + effort.answers], effort.answer_tokens) for start in starts]
    tokens = sum(map(len, prompts)) + sum(len(answer) - 1 for own in answers for answer in own)
    return Sequences(model, chosen, prompts, answers, tokens)


def token_weights(batch: Batch) -> Tensor:
    """How much each token's error counts."""
    opening = torch.cat([torch.arange(length) < _OPENING_TOKENS for length in batch.layout.lengths])
    return torch.where(batch.layout.is_image | opening, _MINOR_WEIGHT, 1.0)


def _kept(answers: list[list[int]], most_tokens: int) -> list[list[int]]:
    """Whole answers, each once. A second long answer adds less than it costs."""
    kept = answers[:1]
    for answer in answers[1:]:
        if answer not in kept and sum(map(len, kept)) + len(answer) <= most_tokens:
            kept.append(answer)
    return kept
