"""The prompts that a model's card shows. A specialist does its real work only when it is asked in those words."""

import re
from pathlib import Path

_MOST_PROMPTS = 4
# As example code writes them: a chat's text part, or a variable that holds the prompt.
_PROMPT = re.compile(
    r"""(?:["']text["']\s*:|^[ \t]*(?:prompt|question|instruction)(?:_text)?\s*=)\s*"""
    r"""(["'])(?P<text>[^\n\\]{4,400}?)\1""",
    re.IGNORECASE | re.MULTILINE,
)
_MARKUP = re.compile(r"[<>{}]|\[INST\]|USER:")


def card_prompts(folder: Path) -> list[str]:
    """In the card's order. Prompts that are already inside a chat template are left out."""
    card = folder / "README.md"
    found = _PROMPT.finditer(card.read_text(encoding="utf-8", errors="replace")) if card.is_file() else ()
    prompts = dict.fromkeys(match["text"].strip() for match in found)
    return [prompt for prompt in prompts if prompt and not _MARKUP.search(prompt)][:_MOST_PROMPTS]
