"""How much checking a model gets. The cost model decides it from sizes, so a slow or busy machine checks no less."""

from dataclasses import dataclass

LONG_TOKENS = 1000
"""Of the gate's long prompts."""


@dataclass(frozen=True)
class CheckBudget:
    is_reduced: bool
    """For a model that is large for its machine: smaller rounds of samples, and fewer prompts in the gate."""
    long_prompt_pictures: tuple[int, ...]
    """The number of pictures in each of the gate's long prompts."""
