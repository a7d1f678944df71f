"""The float model's greedy answers, by speculative decoding (Leviathan et al., arXiv:2211.17192).

A faster runtime drafts some tokens, and one pass in PyTorch confirms them up to the first that it would not have
chosen. A wrong draft therefore costs only time. Where two tokens are all but tied, either counts as its choice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vlmfarm_engine.models.attention import Visibility, decoder_attention
from vlmfarm_engine.models.batching import KV_CACHE_BYTES, split_by_total
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.float_model.recurrent import RecurrentState
from vlmfarm_engine.models.generation import Stepper
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.system.scratch import file_backed_zeros

_TIE_NATS = 0.02
_FIRST_DRAFT, _LONGEST_DRAFT = 16, 128
_ROWS_AT_ONCE = 256
_NO_GUESS = -1


class Answer(NamedTuple):
    tokens: Tensor
    states: Tensor
    """[tokens, hidden]: the residual stream that predicts each."""


@dataclass
class _Sequence:
    """Neither model has been fed the last of `tokens` yet."""

    prompt: Prompt
    cache: list[list[Tensor]]
    """Each layer's keys and values, [1, KV heads, capacity, head size], in a scratch file."""
    recurrent: dict[int, RecurrentState]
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
    token_values = sum(heads * size for layer in decoder.structure for heads, size in layer.cache_shapes)
    answers: list[Answer] = []
    for batch in split_by_total([4 * token_values * (len(prompt) + max_tokens) for prompt in prompts], KV_CACHE_BYTES):
        sequences = [_new_sequence(decoder, prompt, len(prompt) + max_tokens, scratch) for prompt in prompts[batch]]
        _answer(decoder, sequences, max_tokens, drafter)
        answers += [Answer(torch.tensor(own.tokens), torch.cat(own.states)) for own in sequences]
    return answers


def _new_sequence(decoder: FloatDecoder, prompt: Prompt, capacity: int, scratch: Path) -> _Sequence:
    shapes = [layer.cache_shapes for layer in decoder.structure]
    sizes = [heads * capacity * size for own in shapes for heads, size in own]
    parts = iter(file_backed_zeros(scratch, sum(sizes)).split(sizes))
    cache = [[next(parts).view(1, heads, capacity, size) for heads, size in own] for own in shapes]
    recurrent = {layer.index: RecurrentState(decoder.config) for layer in decoder.layers if layer.recurrent}
    return _Sequence(prompt, cache, recurrent)


def _answer(decoder: FloatDecoder, sequences: list[_Sequence], max_tokens: int, drafter: Stepper | None) -> None:
    for sequence in sequences:
        prompt = sequence.prompt
        hidden = decoder.run(
            prompt.embeds, _Extension([sequence], [len(prompt)], prompt.positions), prompt.layer_inputs
        )
        _confirm(decoder, [sequence], [[_NO_GUESS]], hidden[-1:].clone())
    if drafter:
        drafter.prefill([sequence.prompt for sequence in sequences], 1, max_tokens)
        for row in range(len(sequences)):
            drafter.settle(row, 0)

    def is_open(tokens: list[int]) -> bool:
        return tokens[-1] not in decoder.end_tokens and len(tokens) < max_tokens

    while active := {row: own for row, own in enumerate(sequences) if is_open(own.tokens)}:
        drafts = {row: [] if drafter else [_NO_GUESS] for row in active}
        rows = list(active)
        while drafter and rows:
            logits = drafter.step(rows, [(drafts[row] or active[row].tokens)[-1] for row in rows])
            for row, token in zip(rows, logits.numpy().argmax(-1).tolist(), strict=True):
                drafts[row].append(token)
            rows = [row for row in rows if len(drafts[row]) < active[row].draft_length]
            rows = [row for row in rows if is_open(active[row].tokens + drafts[row])]
        hidden = _read_drafts(decoder, list(active.values()), list(drafts.values()))
        kept = _confirm(decoder, list(active.values()), list(drafts.values()), hidden)
        for (row, draft), count in zip(drafts.items(), kept, strict=True):
            active[row].draft_length = min(2 * count, _LONGEST_DRAFT)
            if drafter:
                drafter.settle(row, len(draft) - count)


def _read_drafts(decoder: FloatDecoder, sequences: list[_Sequence], drafts: list[list[int]]) -> Tensor:
    """The residual stream that predicts each token of each draft, end to end."""
    tokens, positions = [], []
    for sequence, draft in zip(sequences, drafts, strict=True):
        tokens += [sequence.tokens[-1], *draft[:-1]]
        positions.append(sequence.prompt.positions[:, -1:] + len(sequence.tokens) + torch.arange(len(draft)))
    return decoder.run(decoder.look_up(tokens), _Extension(sequences, list(map(len, drafts)), torch.cat(positions, 1)))


def _confirm(decoder: FloatDecoder, sequences: list[_Sequence], drafts: list[list[int]], hidden: Tensor) -> list[int]:
    """Adds each draft up to its first wrong token, which is corrected. Gives the number of tokens added to each."""
    drafted = torch.tensor([token for draft in drafts for token in draft])
    chosen = []
    for states, tokens in zip(hidden.split(_ROWS_AT_ONCE), drafted.split(_ROWS_AT_ONCE), strict=True):
        logits = decoder.logits(states)
        best = logits.max(1)
        is_tied = best.values - logits[torch.arange(len(tokens)), tokens] < _TIE_NATS
        chosen.append(torch.where(is_tied & (tokens != _NO_GUESS), tokens, best.indices))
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
    """The `TokenMixer` for `lengths` more tokens of each sequence."""

    sequences: list[_Sequence]
    lengths: list[int]
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, sees: Visibility) -> Tensor:
        contexts = []
        parts = (part.split(self.lengths, dim=2) for part in (query, key, value))
        for sequence, queries, new_keys, new_values in zip(self.sequences, *parts, strict=True):
            keys, values = (stored[:, :, : sequence.fed + queries.shape[2]] for stored in sequence.cache[layer])
            keys[:, :, sequence.fed :], values[:, :, sequence.fed :] = new_keys, new_values
            is_image = None if sequence.fed else sequence.prompt.is_image
            contexts.append(decoder_attention(queries, keys, values, scale, sees, is_image))
        return torch.cat(contexts, dim=2)

    def recur(self, layer: int, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        parts = zip(self.sequences, hidden.split(self.lengths, dim=1), strict=True)
        return torch.cat([own.recurrent[layer].read(forward, part, own.fed) for own, part in parts], dim=1)
