"""The models, samples and recipes that `compression.py` runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from benchmarks.checkpoints import as_published, at_7b_width, with_one_tile

RECIPES = {
    "fast": ("--method", "fast"),
    "auto": (),
    "best": ("--method", "best"),
    "int3": ("--weight-format", "int3"),
    "all-layers": ("--all-layers",),
    "smallest": ("--smallest", "--max-accuracy-drop", "0.005"),
    "peer-awq": ("--awq",),
    "peer-best": ("--awq", "--scale-estimation", "--gptq"),
    "autoround": (),
}


def tool_of(recipe: str) -> str:
    return {"peer": "optimum-cli", "autoround": "AutoRound"}.get(recipe.partition("-")[0], "vlmfarm")


@dataclass(frozen=True)
class Workload:
    write_checkpoint: Callable[[Path], None]
    recipes: tuple[str, ...]
    kind: Literal["pictures", "pages"] = "pictures"
    group_size: int = 64
    samples: int = 32
    is_trained: bool = True
    """Untrained layers magnify any rounding, so such a model is not scored, and its job accepts a KL of 1."""


_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOADS = {
    "docling": Workload(
        partial(as_published, "ibm-granite/granite-docling-258M"), ("auto", "peer-best", "smallest"), "pages"
    ),
    "smolvlm": Workload(partial(as_published, _SMOLVLM), ("auto", "peer-best")),
    "one-tile": Workload(partial(with_one_tile, _SMOLVLM), ("auto", "peer-best", "fast", "best")),
    "one-tile-320": Workload(partial(with_one_tile, _SMOLVLM), ("auto",), samples=320),
    "wide": Workload(partial(at_7b_width, 1), ("auto", "peer-best"), group_size=128, is_trained=False),
    "7b": Workload(partial(at_7b_width, 32), ("auto",), group_size=128, samples=8, is_trained=False),
}
