"""Draws bar, line and pie charts."""

import random

from PIL.Image import Image

from vlmfarm_engine.samples.builtin.canvas import COLOURS, FAINT, INK, Canvas
from vlmfarm_engine.samples.builtin.topics import Topic

_LEFT, _TOP = 64, 84


def draw_chart(topic: Topic, number: int, chance: random.Random) -> Image:
    chart = Canvas(chance.randint(800, 880), chance.randint(360, 400), chance.choice(("white", "white", "#f6f7f9")))
    chart.write(chart.width / 2, 28, f"{topic.title}: {topic.measure}", 22, anchor="mm")
    items = chance.sample(topic.items, chance.randint(3, 5))
    (_bars, _lines, _pie)[number % 3](chart, list(zip(items, chance.sample(COLOURS, 5), strict=False)), chance)
    return chart.image


def _bars(chart: Canvas, series: list[tuple[str, str]], chance: random.Random) -> None:
    top = chance.choice((50, 100, 250, 1000))
    step = _axes(chart, [item for item, _ in series], top)
    for index, (_, colour) in enumerate(series):
        value, x = chance.randint(top // 10, top), _LEFT + (index + 0.5) * step
        y = _height(chart, value / top)
        chart.draw.rectangle((x - step / 3, y, x + step / 3, _height(chart, 0)), colour)
        chart.write(x, y - 4, str(value), 16, anchor="md")


def _lines(chart: Canvas, series: list[tuple[str, str]], chance: random.Random) -> None:
    first = chance.randint(2005, 2018)
    years = [str(year) for year in range(first, first + chance.randint(5, 8))]
    step = _axes(chart, years, chance.choice((50, 100, 500)))
    for row, (item, colour) in enumerate(series[:3]):
        share, trend, points = chance.uniform(0.2, 0.8), chance.uniform(-0.07, 0.07), []
        for index in range(len(years)):
            share = min(1, max(0.02, share + trend + chance.uniform(-0.08, 0.08)))
            points.append((_LEFT + (index + 0.5) * step, _height(chart, share)))
            chart.draw.circle(points[-1], 5, colour)
        chart.draw.line(points, colour, 3)
        _legend(chart, _LEFT + row * 160, 60, item, colour)


def _pie(chart: Canvas, series: list[tuple[str, str]], chance: random.Random) -> None:
    cuts = [0, *sorted(chance.sample(range(6, 95, 4), len(series) - 1)), 100]
    side = min(chart.height - 110, chart.width - 270)
    for index, (item, colour) in enumerate(series):
        start, end = cuts[index : index + 2]
        chart.draw.pieslice((30, 74, 30 + side, 74 + side), start * 3.6 - 90, end * 3.6 - 90, colour, "white", 2)
        _legend(chart, side + 60, 130 + index * 36, f"{item} {end - start}%", colour)


def _axes(chart: Canvas, labels: list[str], top: int) -> float:
    """Returns the width of one label's column."""
    right = chart.width - 24
    for tick in range(6):
        y = _height(chart, tick / 5)
        chart.draw.line((_LEFT, y, right, y), FAINT if tick else INK)
        chart.write(_LEFT - 8, y, str(top * tick // 5), 15, anchor="rm")
    step = (right - _LEFT) / len(labels)
    for index, label in enumerate(labels):
        chart.write(_LEFT + (index + 0.5) * step, chart.height - 30, label, 15, anchor="mm")
    return step


def _height(chart: Canvas, share: float) -> float:
    bottom = chart.height - 50
    return bottom - share * (bottom - _TOP)


def _legend(chart: Canvas, x: float, y: float, text: str, colour: str) -> None:
    chart.draw.rectangle((x, y - 7, x + 14, y + 7), colour)
    chart.write(x + 22, y, text, 17, anchor="lm")
