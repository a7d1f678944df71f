"""Scores bundles in optimum-intel against their checkpoint in transformers. None of the engine's scoring code runs."""

import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jiwer
import torch
from optimum.intel import OVModelForVisualCausalLM
from torch.nn.functional import kl_div
from transformers import AutoModelForImageTextToText, AutoProcessor, StoppingCriteria

from benchmarks.peer import allow_smolvlm
from benchmarks.sample_folders import Row, model_inputs, read_folder
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH

allow_smolvlm()


@dataclass(frozen=True)
class Scorer:
    checkpoint: Path
    samples: Path
    as_served: bool
    """Whole answers under the runtime's defaults. Otherwise 48 tokens, with only the weights' error."""
    reference_file: Path

    @torch.inference_mode()
    def score(self, bundle: Path) -> dict[str, float]:
        if (bundle / LANGUAGE_GRAPH).exists():
            model = OVModelForVisualCausalLM.from_pretrained(bundle, ov_config={} if self.as_served else EXACT)
        else:
            model = AutoModelForImageTextToText.from_pretrained(bundle, dtype=torch.float32)
        divergence, same, tokens = 0.0, 0, 0
        for row, (answer, expected) in zip(self._rows, self._reference, strict=True):
            inputs = model_inputs(self._processor, row)
            forced = torch.cat([inputs["input_ids"], answer[None, :-1]], dim=1)
            output = model(**inputs | {"input_ids": forced, "attention_mask": torch.ones_like(forced)})
            actual = output.logits[0, -len(answer) :].log_softmax(-1)
            divergence += float(kl_div(actual, expected, reduction="sum", log_target=True))
            same += int((actual.argmax(-1) == answer).sum())
            tokens += len(answer)
        scores = {"kl": divergence / tokens, "top1": same / tokens}
        return scores | (self._read(model, bundle.name) if "answer" in self._rows[0] else {})

    def _read(self, model: Any, name: str) -> dict[str, float]:
        answers, steps = [], []
        for row in self._rows:
            clock = _Clock()
            answers.append(self._generate(model, row, stopping_criteria=[clock])[0])
            steps.append(clock.times.diff())
            print(f"{name}: {self._processor.decode(answers[-1])!r}", flush=True)
        return {
            "word_error": self._word_error(answers),
            "float_word_error": self._word_error([answer for answer, _ in self._reference]),
            "tokens_per_second": 1 / float(torch.cat(steps).median()),
        }

    def _word_error(self, answers: list[torch.Tensor]) -> float:
        texts = [re.sub(r"<[^<>]*>|\s", " ", self._processor.decode(answer)) for answer in answers]
        return jiwer.wer([row["answer"] for row in self._rows], texts)

    @cached_property
    def _reference(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The float model's answers, with the log-probabilities of each step."""
        if not self.reference_file.exists():
            model = AutoModelForImageTextToText.from_pretrained(self.checkpoint, dtype=torch.float32)
            answers = (self._generate(model, row, output_logits=True) for row in self._rows)
            torch.save([(answer, torch.cat(logits).log_softmax(-1)) for answer, logits in answers], self.reference_file)
        return torch.load(self.reference_file, mmap=True)

    def _generate(self, model: Any, row: Row, **options: Any) -> tuple[torch.Tensor, Any]:
        inputs, limit = model_inputs(self._processor, row), 512 if self.as_served else 48
        output = model.generate(
            **inputs, max_new_tokens=limit, do_sample=False, use_cache=True, return_dict_in_generate=True, **options
        )
        return output.sequences[0, inputs["input_ids"].shape[1] :], output.logits

    @cached_property
    def _processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.checkpoint)

    @cached_property
    def _rows(self) -> list[Row]:
        return list(read_folder(self.samples))


class _Clock(StoppingCriteria):
    """Notes when each token comes, and stops nothing."""

    times = torch.empty(0, dtype=torch.float64)

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        self.times = torch.cat([self.times, self.times.new_tensor([time.perf_counter()])])
        return torch.zeros(len(tokens), dtype=torch.bool)
