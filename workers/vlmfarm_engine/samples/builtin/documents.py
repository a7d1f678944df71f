"""Draws reports, invoices and slides."""

import random

from PIL.Image import Image

from vlmfarm_engine.samples.builtin.canvas import COLOURS, FAINT, Canvas
from vlmfarm_engine.samples.builtin.topics import Topic


def draw_document(topic: Topic, number: int, chance: random.Random) -> Image:
    return (_report, _invoice, _slide)[number % 3](topic, chance).image


def _report(topic: Topic, chance: random.Random) -> Canvas:
    page = Canvas(chance.randint(480, 540), 640, chance.choice(("white", "#fbf7ec", "#f2f2f2")))
    size, width = chance.randint(17, 20), page.width - 72
    page.write(36, 32, topic.title, 28, chance.choice(COLOURS))
    page.write(36, 72, _date(chance), 15)
    page.draw.line((36, 98, page.width - 36, 98), FAINT, 2)
    split = chance.randint(2, 3)
    y = page.paragraph(36, 114, width, " ".join(topic.sentences[:split]), size)
    y = page.paragraph(36, y + size, width, " ".join(topic.sentences[split:]), size) + size
    for item in chance.sample(topic.items, 3):
        page.write(56, y, f"- {item}: {chance.randint(12, 940)}", size)
        y += size * 1.5
    page.write(page.width / 2, page.height - 24, f"Page {chance.randint(1, 40)}", 13, anchor="mm")
    return page


def _invoice(topic: Topic, chance: random.Random) -> Canvas:
    page = Canvas(chance.randint(460, 520), chance.randint(540, 620), chance.choice(("white", "#fdfcf5")))
    right = page.width - 32
    page.write(32, 28, f"{chance.choice(('INVOICE', 'RECEIPT', 'ORDER'))} {chance.randint(1000, 9999)}", 30)
    page.write(32, 72, f"{topic.title}, {_date(chance)}", 16)
    page.draw.rectangle((24, 116, right + 8, 150), chance.choice(COLOURS))

    def line(y: int, item: str, quantity: str, amount: str, colour: str | None = None) -> None:
        page.write(32, y, item, 19, colour)
        page.write(right - 130, y, quantity, 19, colour, "ra")
        page.write(right, y, amount, 19, colour, "ra")

    line(122, "Item", "Qty", "Amount", "white")
    y, total = 164, 0
    for item in chance.sample(topic.items, chance.randint(3, 5)):
        quantity = chance.randint(1, 12)
        cents = quantity * chance.randint(150, 4000)
        line(y, item, str(quantity), f"${cents / 100:.2f}")
        page.draw.line((24, y + 32, right + 8, y + 32), FAINT)
        y, total = y + 42, total + cents
    line(y + 8, "Total due", "", f"${total / 100:.2f}")
    page.paragraph(32, y + 70, right - 32, f"Please pay within {chance.choice((7, 14, 30))} days. Thank you.", 17)
    return page


def _slide(topic: Topic, chance: random.Random) -> Canvas:
    page = Canvas(640, chance.choice((400, 480)), *chance.choice((("white", "#202124"), ("#14213d", "white"))))
    accent = chance.choice(COLOURS)
    page.draw.rectangle((0, 0, page.width, 76), accent)
    page.write(32, 38, topic.title, 32, "white", "lm")
    y = 108.0
    for sentence in chance.sample(topic.sentences, 3):
        page.draw.ellipse((34, y + 8, 44, y + 18), accent)
        y = page.paragraph(58, y, page.width - 100, sentence, 22) + 20
    page.write(page.width - 20, page.height - 16, _date(chance), 13, anchor="rm")
    return page


def _date(chance: random.Random) -> str:
    month = chance.choice(("January", "March", "April", "June", "August", "October", "November"))
    return f"{chance.randint(1, 28)} {month} {chance.randint(2012, 2025)}"
