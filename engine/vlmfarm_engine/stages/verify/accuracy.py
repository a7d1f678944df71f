"""Scores answers against labels: by exact match, by word error or by the fields of a JSON object."""

import json
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jiwer

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Accuracy
from vlmfarm_core.spec import Metric
from vlmfarm_engine.stages.verify.intervals import ratio_with_error

_SHORT_LABEL_WORDS = 4
_TAG = re.compile(r"</?[A-Za-z|][^<>]*>")
# Chinese, Japanese and Thai put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3000-\u9fff\uff00-\uffef"
_WORD = re.compile(f"{_TAG.pattern}|[{_UNSPACED}]|[^\\s<{_UNSPACED}]+|<")
_AROUND = " .,;:!?\"'*`。"

Score = tuple[int, int]
"""How many of a label's units an answer has right, and how many units there are."""


def choose_metric(labels: Sequence[str], asked: Metric | None) -> Metric:
    are_json = all(label.lstrip().startswith(("{", "[", "`")) and _fields(label) for label in labels)
    if asked == "json_fields" and not all(map(_fields, labels)):
        raise VlmfarmError(ErrorCode.INVALID_DATASET, "The metric json_fields needs labels that are JSON objects.")
    if asked or are_json:
        return asked or "json_fields"
    is_short = statistics.median(len(_WORD.findall(label)) for label in labels) <= _SHORT_LABEL_WORDS
    return "exact_match" if is_short else "word_error"


def measure_accuracy(
    metric: Metric, labels: Sequence[Sequence[str]], float_answers: Sequence[str], answers: Sequence[str]
) -> Accuracy:
    """Of several labels for one sample, each answer gets the one that suits it best."""
    sizes = [_SCORERS[metric](own[0], own[0])[1] for own in labels]

    def right(texts: Sequence[str]) -> list[float]:
        shares = (max(_share(metric, label, text) for label in own) for own, text in zip(labels, texts, strict=True))
        return [share * size for share, size in zip(shares, sizes, strict=True)]

    before, after, total = right(float_answers), right(answers), sum(sizes)
    lost = [one - other for one, other in zip(before, after, strict=True)]
    # As if one more unit were lost and one gained (Bonett and Price): a few equal scores must not look like certainty.
    drop, error = ratio_with_error(lost, sizes, added_variance=2 / (total + 2) ** 2)
    return Accuracy(
        metric=metric,
        samples=len(labels),
        float_model=sum(before) / total,
        bundle=sum(after) / total,
        drop=drop,
        drop_error=min(error, 1),
        lost=sum(max(own, 0) for own in lost) / total,
    )


def word_score(label: str, answer: str) -> Score:
    """The label's words less the edits that lead to the answer, and at least none."""
    expected, actual = _words(label, label), _words(answer, label)
    if not (expected and actual):
        return int(expected == actual), max(1, len(expected))
    edits = jiwer.process_words(" ".join(expected), " ".join(actual))
    return max(0, edits.hits - edits.insertions), edits.hits + edits.substitutions + edits.deletions


def _share(metric: Metric, label: str, answer: str) -> float:
    right, units = _SCORERS[metric](label, answer)
    return right / units


def _exact_score(label: str, answer: str) -> Score:
    return int(_plain(" ".join(_words(label, label))) == _plain(" ".join(_words(answer, label)))), 1


def _json_score(label: str, answer: str) -> Score:
    """A field that only the answer has counts against it, as an added word does."""
    expected, actual = _fields(label), _fields(answer)
    right = len(expected.items() & actual.items()) - len(actual.keys() - expected.keys())
    return max(0, right), len(expected)


def _words(text: str, label: str) -> list[str]:
    """Tags such as `<td>` or `<loc_12>` count only if the label has tags too."""
    words = _WORD.findall(unicodedata.normalize("NFC", text))
    return words if _TAG.search(label) else [word for word in words if not _TAG.fullmatch(word)]


def _plain(text: str) -> str:
    """Without case, or the punctuation around it. The point of `.5` stays."""
    folded = " ".join(text.casefold().split()).rstrip(_AROUND)
    return folded.lstrip(_AROUND.replace(".", "")) or text


def _fields(text: str) -> dict[tuple[str | int, ...], str]:
    """The values of the first JSON object or list in the text, by their paths. None if it is not valid JSON."""
    if opening := re.search(r"[{\[]", text):
        with suppress(ValueError, RecursionError):
            return dict(_leaves((), json.JSONDecoder().raw_decode(text, opening.start())[0]))
    return {}


def _leaves(path: tuple[str | int, ...], value: Any) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*path, key), inner)
    else:
        yield path, _plain(str(int(value) if isinstance(value, float) and value.is_integer() else value))


_SCORERS: dict[Metric, Callable[[str, str], Score]] = {
    "exact_match": _exact_score,
    "word_error": word_score,
    "json_fields": _json_score,
}
