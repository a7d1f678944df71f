"""The geometry of the plot of layers. The template draws it as SVG."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vlmfarm_core.manifest import Layer

_COLOURS = ("#2f6fb5", "#d9822b", "#2f9e77", "#a259b5", "#c8463d", "#8a8f2b", "#6b7684")
_MOST_LABELS = 16
_SMALLEST_ERROR = 1e-9


@dataclass(frozen=True)
class Bar:
    layer: Layer
    form: str
    colour: str
    height: float | None
    """From 0 to 1. None where no error was measured."""


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    legend: list[tuple[str, str, int]]
    """Each form, its colour and its number of layers."""
    levels: list[tuple[float, str]]
    """Heights on the logarithmic axis, with their labels. Empty if no layer has an error."""
    marks: list[tuple[int, str]]
    """The bars at which decoder layers start."""


def layer_plot(layers: Sequence[Layer]) -> Plot:
    forms = Counter(map(_form, layers)).most_common()
    colours = {form: _COLOURS[index % len(_COLOURS)] for index, (form, _) in enumerate(forms)}
    logs = [_log(layer.error) for layer in layers]
    measured = [log for log in logs if log is not None]
    low, high = (math.ceil(min(measured)) - 1, math.ceil(max(measured))) if measured else (0, -1)
    bars = [
        Bar(layer, _form(layer), colours[_form(layer)], None if log is None else (log - low) / (high - low))
        for layer, log in zip(layers, logs, strict=True)
    ]
    starts: dict[str, int] = {}
    for index, layer in enumerate(layers):
        if number := re.match(r"layers\.(\d+)\.", layer.name):
            starts.setdefault(number[1], index)
    marks = [(index, number) for number, index in starts.items()]
    return Plot(
        bars,
        [(form, colours[form], count) for form, count in forms],
        [((power - low) / (high - low), f"{10.0**power:g}") for power in range(low, high + 1)],
        marks[:: max(1, math.ceil(len(marks) / _MOST_LABELS))],
    )


def _form(layer: Layer) -> str:
    return layer.precision + (f", groups of {layer.group_size}" if (layer.group_size or 0) > 0 else "")


def _log(error: float | None) -> float | None:
    return math.log10(max(error, _SMALLEST_ERROR)) if error is not None and math.isfinite(error) else None
