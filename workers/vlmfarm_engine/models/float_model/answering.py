"""The float model's greedy answers, by speculative decoding (Leviathan et al., arXiv:2211.17192).

A faster runtime drafts some tokens, and one pass in PyTorch confirms them up to the first that it would not have
chosen. A wrong draft therefore costs time, and never changes an answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vlmfarm_engine.models.attention import attention
from vlmfarm_engine.models.batching import KV_CACHE_BYTES, split_by_total
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.generation import Stepper
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.system.scratch import file_backed_zeros

_TIE_NATS = 0.02
_FIRST_DRAFT, _LONGEST_DRAFT = 16, 128
_ROWS_AT_ONCE = 256


class Answer(NamedTuple):
    tokens: Tensor
    states: Tensor
    """[tokens, hidden]: the residual stream that predicts each."""


@dataclass
class _Sequence:
    """Neither model has been fed the last of `tokens` yet."""

    prompt: Prompt
    cache: Tensor
    """[layers, 2, 1, KV heads, capacity, head size], in a scratch file."""
    tokens: list[int] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    draft_length: int = _FIRST_DRAFT

    @property
    def fed(self) -> int:
        return len(self.prompt) + len(self.tokens) - 1 if self.tokens else 0


def greedy_answers(
    decoder: FloatDecoder, prompts: Sequence[Prompt], max_tokens: int, drafter: Stepper | None, scratch: Path
) -> list[Answer]:
    """Without a drafter, each pass gives each answer one token."""
    block = decoder.layers[0][0]
    size = block.module.head_dim
    shapes = [
        torch.Size([len(decoder.layers), 2, 1, len(block.weight("k_proj")) // size, len(prompt) + max_tokens, size])
        for prompt in prompts
    ]
    answers: list[Answer] = []
    for batch in split_by_total([4 * shape.numel() for shape in shapes], KV_CACHE_BYTES):
        sequences = [
            _Sequence(prompt, file_backed_zeros(scratch, *shape))
            for prompt, shape in zip(prompts[batch], shapes[batch], strict=True)
        ]
        _answer(decoder, sequences, max_tokens, drafter)
        answers += [Answer(torch.tensor(own.tokens), torch.cat(own.states)) for own in sequences]
    return answers


def _answer(decoder: FloatDecoder, sequences: list[_Sequence], max_tokens: int, drafter: Stepper | None) -> None:
    for sequence in sequences:
        prompt = sequence.prompt
        hidden = decoder.run(
            prompt.embeds, _Extension([sequence], [len(prompt)], prompt.positions), prompt.layer_inputs
        )
        _confirm(decoder, [sequence], [[0]], hidden[-1:].clone(), tie=0)
    if drafter:
        drafter.prefill([sequence.prompt for sequence in sequences], 1, max_tokens)

    def is_open(tokens: list[int]) -> bool:
        return tokens[-1] not in decoder.end_tokens and len(tokens) < max_tokens

    while active := {row: own for row, own in enumerate(sequences) if is_open(own.tokens)}:
        drafts = {row: [] if drafter else [0] for row in active}
        rows = list(active)
        while drafter and rows:
            logits = drafter.step(rows, [(drafts[row] or active[row].tokens)[-1] for row in rows])
            for row, token in zip(rows, logits.numpy().argmax(-1).tolist(), strict=True):
                drafts[row].append(token)
            rows = [row for row in rows if len(drafts[row]) < active[row].draft_length]
            rows = [row for row in rows if is_open(active[row].tokens + drafts[row])]
        hidden = _read_drafts(decoder, list(active.values()), list(drafts.values()))
        kept = _confirm(decoder, list(active.values()), list(drafts.values()), hidden, _TIE_NATS if drafter else 0)
        for (row, draft), count in zip(drafts.items(), kept, strict=True):
            active[row].draft_length = min(2 * count, _LONGEST_DRAFT)
            if drafter:
                drafter.rewind(row, len(draft) - count)


def _read_drafts(decoder: FloatDecoder, sequences: list[_Sequence], drafts: list[list[int]]) -> Tensor:
    """The residual stream that predicts each token of each draft, end to end."""
    tokens, positions = [], []
    for sequence, draft in zip(sequences, drafts, strict=True):
        tokens += [sequence.tokens[-1], *draft[:-1]]
        positions.append(sequence.prompt.positions[:, -1:] + len(sequence.tokens) + torch.arange(len(draft)))
    return decoder.run(decoder.look_up(tokens), _Extension(sequences, list(map(len, drafts)), torch.cat(positions, 1)))


def _confirm(
    decoder: FloatDecoder, sequences: list[_Sequence], drafts: list[list[int]], hidden: Tensor, tie: float
) -> list[int]:
    """Adds each draft up to its first wrong token, which is corrected. Gives the number of tokens added to each."""
    drafted = torch.tensor([token for draft in drafts for token in draft])
    chosen = []
    for states, tokens in zip(hidden.split(_ROWS_AT_ONCE), drafted.split(_ROWS_AT_ONCE), strict=True):
        logits = decoder.logits(states)
        best = logits.max(1)
        chosen.append(torch.where(best.values - logits.gather(1, tokens[:, None])[:, 0] < tie, tokens, best.indices))
    lengths, counts = list(map(len, drafts)), []
    for sequence, draft, own, states in zip(
        sequences, drafts, torch.cat(chosen).split(lengths), hidden.split(lengths), strict=True
    ):
        right = own.tolist()
        counts.append(next((place + 1 for place, token in enumerate(draft) if token != right[place]), len(draft)))
        sequence.tokens += right[: counts[-1]]
        sequence.states.append(states[: counts[-1]].clone())
    return counts


@dataclass(frozen=True)
class _Extension:
    """Attention for `lengths` more tokens of each sequence."""

    sequences: list[_Sequence]
    lengths: list[int]
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        contexts = []
        parts = query.split(self.lengths, dim=2), torch.stack([key, value]).split(self.lengths, dim=3)
        for sequence, queries, added in zip(self.sequences, *parts, strict=True):
            stored = sequence.cache[layer, :, :, :, : sequence.fed + added.shape[3]]
            stored[:, :, :, sequence.fed :] = added
            contexts.append(attention(queries, stored[0], stored[1], scale, is_causal=True))
        return torch.cat(contexts, dim=2)
