"""Try a bundle: one question, about any number of picture files, after any earlier turns."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.inspection import Completion
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.graphs.files import require_bundle
from vlmfarm_engine.models.runtimes.graph_model import GraphModel, answer_text
from vlmfarm_engine.samples.columns import QUESTION_COLUMNS, Row, refusal
from vlmfarm_engine.samples.folder import embedded_bytes
from vlmfarm_engine.samples.formats import ToolUseError
from vlmfarm_engine.samples.pictures import UnreadablePictureError, check_size, decode
from vlmfarm_engine.samples.sample import Picture, Sample, Turn
from vlmfarm_engine.samples.tables import read_table
from vlmfarm_engine.samples.turns import PictureCell, read_conversation
from vlmfarm_engine.system.errors import error_tail


@dataclass(frozen=True)
class _Decoded:
    image: Image

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.image.tobytes()).hexdigest()

    def open(self) -> Image:
        return self.image


def ask(
    bundle: Path,
    question: str,
    images: Sequence[Path] = (),
    max_new_tokens: int = 128,
    system: str | None = None,
    history: Path | Sequence[Mapping[str, Any]] = (),
    on_text: Callable[[str], None] | None = None,
) -> Completion:
    """The greedy answer of the stateful graph, with the bundle's processor and the runtime's default settings.

    `history` is a list of messages, or a file with one conversation. `on_text` gets the answer piece by piece.
    """
    if max_new_tokens < 1:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    if not question.strip():
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "The question is empty.")
    require_bundle(bundle)
    turns = _read_history(history)
    if system:
        turns = [Turn("system", [system]), *(turn for turn in turns if turn.role != "system")]
    sample = Sample([*map(_read_picture, images), question], history=turns)
    family = open_family(bundle)
    model = GraphModel(family)
    try:
        prompt = model.embed(sample)
        room = family.configs.context_length - int(prompt.positions.max()) - 1
        if room < 1:
            message = f"The question and its pictures make {len(prompt):,} tokens, more than the model can read."
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
        tokens, shown = [], 0
        for token, _ in model.steps(prompt, min(max_new_tokens, room)):
            tokens.append(token)
            if on_text and len(text := _settled_text(family, tokens)) > shown:
                on_text(text[shown:])
                shown = len(text)
    except RuntimeError as error:
        raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"OpenVINO cannot run {bundle}: {error_tail(error)}") from error
    answer = answer_text(family, tokens)
    if on_text and len(answer) > shown:
        on_text(answer[shown:])
    ended = tokens[-1] in family.prompter.end_tokens
    return Completion(answer=answer, prompt_tokens=len(prompt), answer_tokens=len(tokens), ended=ended)


def _settled_text(family: Family, tokens: list[int]) -> str:
    """The start of the answer that later tokens cannot change."""
    # SentencePiece decodes a run of byte tokens as a whole, even across special tokens.
    piece = family.prompter.tokenizer.convert_ids_to_tokens(tokens[-1]) or ""
    if piece.startswith("<"):
        return ""
    # A token may end in the middle of a character, and a space may go when punctuation follows.
    return answer_text(family, tokens).rstrip("\ufffd ")


def _read_history(history: Path | Sequence[Mapping[str, Any]]) -> list[Turn]:
    if not history:
        return []
    if isinstance(history, Path):
        if not history.is_file():
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"The history {history} is not a file.")
        rows, folder = list(read_table(history.name, history)), history.parent
        is_one_row = len(rows) == 1 and not rows[0].cells.keys().isdisjoint(QUESTION_COLUMNS)
        row = rows[0] if is_one_row else Row(history.name, {"messages": [one.cells for one in rows]})
    else:
        row, folder = Row("The history", {"messages": list(map(dict, history))}), Path()

    def opened(part: str | PictureCell) -> str | Picture:
        if isinstance(part, str):
            return part
        return _Decoded(decode(embedded_bytes(part))) if part.path is None else _read_picture(folder / part.path)

    try:
        return [Turn(role, list(map(opened, parts))) for role, parts in read_conversation(row).turns]
    except ToolUseError:
        raise refusal(row.place, "it calls tools, which `ask` cannot send") from None
    except UnreadablePictureError as error:
        raise refusal(row.place, f"the embedded picture {error}") from error


def _read_picture(file: Path) -> _Decoded:
    try:
        check_size(file.stat().st_size)
        return _Decoded(decode(file.read_bytes()))
    except OSError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"Cannot read the picture {file}: {error.strerror}.") from error
    except UnreadablePictureError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"The picture {file} {error}.") from error
