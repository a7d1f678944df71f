"""Keeps a user's text from being read as an image marker.

A break goes inside each marker that the text spells out, so that neither a processor nor a tokenizer matches it. The
tokenizer drops the breaks after it has looked for special tokens, and so encodes the very characters that were typed.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import pre_tokenizers

BREAK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use


def break_markers(text: str, markers: Iterable[str]) -> str:
    present = [re.escape(marker) for marker in markers if len(marker.strip()) > 1 and marker in text]
    return re.sub(f"(?={'|'.join(present)})(.)", rf"\1{BREAK}", text, flags=re.DOTALL) if present else text


def drop_breaks(tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    steps = [pre_tokenizers.Split(BREAK, behavior="removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
