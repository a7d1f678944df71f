"""Draws whole pages, at the size of a scan: reports, invoices, papers and slides."""

import random
import string
from collections.abc import Sequence

from PIL.Image import Image

from vlmfarm_engine.samples.builtin.canvas import (
    COLOURS,
    FAINT,
    JAPANESE,
    SANS,
    SERIF,
    SERIF_BOLD,
    SERIF_ITALIC,
    TYPEWRITER,
    Canvas,
)
from vlmfarm_engine.samples.builtin.charts import draw_chart
from vlmfarm_engine.samples.builtin.topics import Topic

_PAPER_SIZES = ((1240, 1754), (1190, 1684), (1120, 1584))
_TINTS = ("white", "white", "#fbf7ec", "#f4f4f4")
_FORMULAS = ("y = αx + βx² + {0}", "σ² = Σ (x − μ)² / {0}", "f(t) = {0} · exp(−λt)", "P = {0} × V / (R + r)")  # noqa: RUF001
_LISTING = ("def total(rows, rate={0}):", "    kept = [r for r in rows if r > 0]", "    return sum(kept) * rate")


def draw_document(topic: Topic, number: int, chance: random.Random) -> Image:
    return (_report, _invoice, _paper, _slide)[number % 4](topic, chance).image


def draw_foreign_page(topic: Topic, number: int, chance: random.Random) -> Image:
    """Every word on it is the topic's, so the page is in one language."""
    page, left, width = _sheet(chance, JAPANESE if max(topic.title) > "\u3000" else SERIF)
    size = chance.randint(26, 32)
    page.write(page.width / 2, 150, topic.title, size + 18, anchor="mm")
    y = page.paragraph(left, 250, width, " ".join(chance.sample(topic.sentences, 3)), size)
    rows = [["", topic.measure, "%"]]
    rows += [[item, str(chance.randint(2, 990)), f"{chance.uniform(1, 60):.1f}"] for item in topic.items[:3]]
    _table(page, left, y + chance.randint(50, 700), width, rows, size, chance)
    return page.image


def _report(topic: Topic, chance: random.Random) -> Canvas:
    page, left, width = _sheet(chance, chance.choice((SANS, SERIF)))
    size, split = chance.randint(22, 27), chance.randint(2, 3)
    page.write(left, 60, f"Ref. {_reference(chance)}", 18)
    page.write(left + width, 60, _date(chance), 18, anchor="ra")
    page.write(left, 140, topic.title, 46, chance.choice((None, *COLOURS[:2])))
    y = page.paragraph(left, 240, width, " ".join(topic.sentences[:split]), size) + size
    page.write(left, y, f"{chance.randint(1, 6)}. Figures for {chance.randint(2012, 2025)}", size + 8)
    y = page.paragraph(left, y + 2.4 * size, width, " ".join([*topic.sentences[split:], _fact(topic, chance)]), size)
    rows = [[topic.measure.capitalize(), "Plan", "Actual", "Change"]]
    for item in chance.sample(topic.items, chance.randint(3, 5)):
        plan, actual = chance.randint(40, 2400), chance.randint(40, 2400)
        rows.append([item, f"{plan:,}", f"{actual:,}", f"{actual / plan - 1:+.1%}"])
    y = _table(page, left, y + chance.randint(40, 260), width, rows, size, chance) + chance.randint(50, 300)
    for number in (1, 2):
        y = page.paragraph(left + 30, y, width - 30, f"{number}. {_fact(topic, chance)}", size) + 10
    page.write(page.width / 2, page.height - 70, f"Page {chance.randint(1, 40)}", 18, anchor="mm")
    return page


def _invoice(topic: Topic, chance: random.Random) -> Canvas:
    page, left, width = _sheet(chance, chance.choice((SANS, SANS, TYPEWRITER)))
    size = chance.randint(22, 28)
    page.write(left, 110, f"{chance.choice(('INVOICE', 'RECEIPT', 'STATEMENT'))} {chance.randint(1000, 99999)}", 52)
    details = (topic.title, f"Date: {_date(chance)}", f"Customer number: {_reference(chance)}")
    for row, line in enumerate(details):
        page.write(left, 220 + 1.6 * size * row, line, size)
    rows, total = [["Description", "Article", "Qty", "Each", "Amount"]], 0.0
    for item in chance.sample(topic.items, chance.randint(4, 5)):
        quantity, price = chance.randint(1, 48), chance.randint(150, 40000) / 100
        rows.append([item, _reference(chance), str(quantity), f"{price:.2f}", f"{quantity * price:.2f}"])
        total += quantity * price
    y = _table(page, left, chance.randint(420, 700), width, rows, size, chance)
    page.write(left + width, y + 40, f"Total due: ${total:,.2f}", size + 4, anchor="ra")
    terms = f"Please pay within {chance.choice((7, 14, 30))} days. {' '.join(chance.sample(topic.sentences, 2))}"
    page.paragraph(left, page.height - 260, width, terms, size)
    return page


def _paper(topic: Topic, chance: random.Random) -> Canvas:
    """Two columns, with a formula, a listing and a figure."""
    page, left, width = _sheet(chance, SERIF)
    size, column = chance.randint(22, 25), width / 2 - 25
    page.write(page.width / 2, 150, f"{topic.title}: a study of {topic.measure}", 40, anchor="mm", face=SERIF_BOLD)
    page.write(page.width / 2, 215, _date(chance), size, anchor="mm", face=SERIF_ITALIC)
    page.write(left, 290, "1 Introduction", size + 4, face=SERIF_BOLD)
    y = page.paragraph(left, 340, column, " ".join(topic.sentences), size) + 40
    formula = chance.choice(_FORMULAS).format(chance.randint(2, 99))
    page.write(left + column / 2, y, formula, size + 2, anchor="mm", face=SERIF_ITALIC)
    figure = draw_chart(topic, chance.randrange(3), chance)
    page.image.paste(figure, ((page.width - figure.width) // 2, 860))
    page.write(page.width / 2, 890 + figure.height, f"Figure 1: {topic.measure} by kind.", size, anchor="mm")
    right = left + column + 50
    page.write(right, 290, "2 Results", size + 4, face=SERIF_BOLD)
    y = page.paragraph(right, 340, column, " ".join(_fact(topic, chance) for _ in range(4)), size) + 30
    for row, line in enumerate(_LISTING):
        page.write(right, y + 28 * row, line.format(chance.randint(1, 9) / 10), 20, face=TYPEWRITER)
    page.write(page.width / 2, page.height - 80, str(chance.randint(1, 300)), size, anchor="mm")
    return page


def _slide(topic: Topic, chance: random.Random) -> Canvas:
    page = Canvas(1280, chance.choice((720, 960)), *chance.choice((("white", "#202124"), ("#14213d", "white"))))
    accent = chance.choice(COLOURS)
    page.draw.rectangle((0, 0, page.width, 140), accent)
    page.write(64, 70, topic.title, 60, "white", "lm")
    y = 200.0
    for sentence in chance.sample(topic.sentences, 3):
        page.draw.circle((78, y + 24), 9, accent)
        y = page.paragraph(116, y, page.width - 200, sentence, 38) + 36
    page.write(page.width - 40, page.height - 32, _date(chance), 24, anchor="rm")
    return page


def _sheet(chance: random.Random, face: str) -> tuple[Canvas, int, int]:
    """An empty page, its left margin and the width of its text."""
    page, margin = Canvas(*chance.choice(_PAPER_SIZES), chance.choice(_TINTS), face=face), chance.randint(80, 140)
    return page, margin, page.width - 2 * margin


def _table(
    page: Canvas, left: float, top: float, width: float, rows: Sequence[Sequence[str]], size: int, chance: random.Random
) -> float:
    """Labels on the left and figures on the right, under a shaded header. Returns where it ends."""
    step, height, has_columns = width / len(rows[0]), 1.9 * size, chance.random() < 0.5
    page.draw.rectangle((left, top, left + width, top + height), chance.choice(("#e4e7eb", "#dcebf7")))
    for row in rows:
        for column, cell in enumerate(row):
            x = left + step * column
            page.write(x + (step - 12 if column else 12), top + height / 2, cell, size, anchor="rm" if column else "lm")
            if column and has_columns:
                page.draw.line((x, top, x, top + height), FAINT, 2)
        top += height
        page.draw.line((left, top, left + width, top), FAINT, 2)
    return top


def _fact(topic: Topic, chance: random.Random) -> str:
    """A sentence whose figures no model can guess: it has to read them."""
    first, second = chance.sample(topic.items, 2)
    return chance.choice(
        (
            f"{first} reached {chance.randint(100, 9000):,} on {_date(chance)}, ahead of {second.lower()}.",
            f"{first} made up {chance.uniform(2, 70):.1f}% of all {topic.measure} (see note {_reference(chance)}).",
            f"We counted {chance.randint(11, 980)} for {first.lower()} and {chance.randint(2, 99)} for the rest.",
            f"{second} cost ${chance.uniform(3, 4000):,.2f} in week {chance.randint(1, 52)}.",
        )
    )


def _reference(chance: random.Random) -> str:
    letters = "".join(chance.choices(string.ascii_uppercase, k=chance.randint(1, 3)))
    return f"{letters}{chance.choice(('', '/', '.', ' '))}{chance.randint(10, 99999)}"


def _date(chance: random.Random) -> str:
    month = chance.choice(("January", "March", "April", "June", "August", "October", "November"))
    return f"{chance.randint(1, 28)} {month} {chance.randint(2012, 2025)}"
