"""Keeps secrets out of logs, events and errors."""

import os
import re
from functools import cache

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|_KEY$|_KEY_ID$")
_SHORTEST_SECRET = 8  # a shorter value would match ordinary words
_SECRET_SHAPES = (
    (re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"), rf"\1{HIDDEN}"),
    (re.compile(r"(?i)\b((?:signature|credential|security-token|password)=)[^\s&'\"]+"), rf"\1{HIDDEN}"),
    (re.compile(r"\b((?i:bearer) )(?!TOKEN\.?(?:\s|$))[^\s&'\"]+"), rf"\1{HIDDEN}"),  # TOKEN is from our own hint
    (re.compile(r"\b(?:hf|vlmf)_[A-Za-z0-9]{30,}"), HIDDEN),
)


def redact(text: str) -> str:
    """Hides the values of this process's secret variables, passwords in URLs, signatures and tokens."""
    for secret in _secret_values():
        text = text.replace(secret, HIDDEN)
    for shape, replacement in _SECRET_SHAPES:
        text = shape.sub(replacement, text)
    return text


@cache
def _secret_values() -> list[str]:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)
