"""The float model's side of the checks: its whole answers, and its opinion of the bundle's."""

from collections.abc import Sequence

from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.prompt import ANSWER_TOKENS, RunnableModel
from vlmfarm_engine.models.runtimes.serving import Reply
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.stages.verify.runaways import runs_away

_MOST_ANSWER_TOKENS = 4096


class FloatAnswers:
    """Each sample is answered once, however many rounds of repair and runtimes ask."""

    def __init__(self, model: RunnableModel, family: Family) -> None:
        self.model, self.family = model, family
        self._answers: dict[str, list[int]] = {}
        self._room: dict[str, int] = {}

    def prepare(self, samples: Sequence[Sample]) -> None:
        """Answers them in one batch, which takes little longer than one of them would."""
        new = {key: sample for sample in samples if (key := samples_digest([sample])) not in self._answers}
        if not new:
            return
        prompts = [self.model.embed(sample) for sample in new.values()]
        limits = [self._limit(sample) for sample in new.values()]
        answers = self.model.answer(prompts, max(limits))
        for key, prompt, limit, answer in zip(new, prompts, limits, answers, strict=True):
            self._room[key] = self.family.configs.context_length - len(prompt)
            self._answers[key] = answer[: min(limit, self._room[key])]

    def tokens(self, sample: Sample) -> list[int]:
        """With the end token, if it came to one."""
        self.prepare([sample])
        return self._answers[samples_digest([sample])]

    def reply(self, sample: Sample) -> Reply:
        return Reply.of(self.tokens(sample), self.family.prompter.end_tokens)

    def bundle_limit(self, sample: Sample) -> int:
        """An answer that is merely longer than the float model's must not pass for one that never ends."""
        reply = self.reply(sample)
        limit = max(self._limit(sample), 2 * len(reply.tokens) * reply.ended)
        return min(limit, self._room[samples_digest([sample])])

    @property
    def ever_ran_away(self) -> bool:
        return any(runs_away(Reply.of(answer, self.family.prompter.end_tokens)) for answer in self._answers.values())

    def logits(self, sample: Sample, reply: Reply) -> Tensor:
        """[tokens, vocabulary], with a last row for the ending if there is one."""
        tokens = [*reply.tokens, *[min(self.family.prompter.end_tokens, default=0)] * reply.ended]
        (logits,) = self.model.logits([self.model.embed(sample)], [tokens])
        if not logits.isfinite().all():
            raise VlmfarmError(ErrorCode.INVALID_MODEL, "The float model itself gives logits that are not finite.")
        return logits

    def _limit(self, sample: Sample) -> int:
        """Enough to write the longest label twice over, since markup may take as much again."""
        longest = max((len(self.family.prompter.tokenizer.encode(label)) for label in sample.labels), default=0)
        return min(max(ANSWER_TOKENS, 2 * longest), _MOST_ANSWER_TOKENS)
