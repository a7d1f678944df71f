"""Draws screenshots of a web shop, a chat and a settings window."""

import random

from PIL.Image import Image

from vlmfarm_engine.samples.builtin.canvas import COLOURS, FAINT, INK, Canvas, wrap
from vlmfarm_engine.samples.builtin.topics import Topic

_THEMES = (("white", INK), ("#f1f3f4", INK), ("#1e1f24", "#eceff1"))
_SETTINGS = ("Send notifications", "Dark mode", "Share my location", "Save automatically", "Weekly summary", "Sounds")
_REPLIES = (
    "Is there any news?",
    "Thanks, what else?",
    "Can you tell me more?",
    "That is good to know.",
    "Why is that?",
)


def draw_screen(topic: Topic, number: int, chance: random.Random) -> Image:
    return (_shop, _chat, _settings)[number % 3](topic, chance.choice(COLOURS), chance).image


def _shop(topic: Topic, accent: str, chance: random.Random) -> Canvas:
    screen = _window(840, 420, topic.title, accent, chance)
    screen.write(820, 28, "Home    Shop    Help    Sign in", 15, "white", "rm")
    screen.paragraph(24, 76, 792, chance.choice(topic.sentences), 20)
    for index, item in enumerate(chance.sample(topic.items, 4)):
        x = 24 + index * 202
        screen.draw.rounded_rectangle((x, 150, x + 186, 396), 8, outline=FAINT, width=2)
        screen.draw.regular_polygon((x + 93, 215, 48), chance.randint(3, 8), fill=chance.choice(COLOURS))
        screen.write(x + 14, 280, item, 20)
        screen.write(x + 14, 308, f"${chance.randint(2, 90)}.{chance.choice((49, 95, 99))}", 18)
        _button(screen, x + 14, 344, 158, "Add to basket", accent)
    return screen


def _chat(topic: Topic, accent: str, chance: random.Random) -> Canvas:
    screen = _window(chance.randint(340, 380), 640, topic.title, accent, chance)
    y, width = 76.0, screen.width - 110
    for pair in zip(chance.sample(_REPLIES, 3), chance.sample(topic.sentences, 3), strict=True):
        for text, x, fill, ink in zip(pair, (74, 12), (accent, "#e3e5e8"), ("white", INK), strict=True):
            height = len(wrap(text, 16, width)) * 22 + 14
            screen.draw.rounded_rectangle((x, y, x + width + 24, y + height), 12, fill)
            screen.paragraph(x + 12, y + 7, width, text, 16, ink)
            y += height + 10
    screen.draw.rounded_rectangle((12, 588, screen.width - 96, 626), 18, outline=FAINT, width=2)
    screen.write(28, 607, "Type a message", 16, "#8a8f98", "lm")
    _button(screen, screen.width - 86, 588, 74, "Send", accent)
    return screen


def _settings(topic: Topic, accent: str, chance: random.Random) -> Canvas:
    screen = _window(chance.randint(580, 640), 420, f"{topic.title} settings", accent, chance)
    for index, item in enumerate(topic.items):
        screen.write(20, 88 + index * 40, item, 18)
    screen.draw.line((170, 56, 170, 420), FAINT, 2)
    right = screen.width - 28
    for index, label in enumerate(chance.sample(_SETTINGS, 5)):
        y, on = 100 + index * 50, chance.random() < 0.5
        screen.write(196, y, label, 19, anchor="lm")
        screen.draw.rounded_rectangle((right - 52, y - 13, right, y + 13), 13, accent if on else "#9aa0a6")
        screen.draw.circle((right - (13 if on else 39), y), 10, "white")
    _button(screen, right - 230, 360, 105, "Cancel", "#70757a")
    _button(screen, right - 110, 360, 110, "Save", accent)
    return screen


def _window(width: int, height: int, title: str, accent: str, chance: random.Random) -> Canvas:
    screen = Canvas(width, height, *chance.choice(_THEMES))
    screen.draw.rectangle((0, 0, width, 56), accent)
    screen.write(20, 28, title, 22, "white", "lm")
    return screen


def _button(screen: Canvas, x: float, y: float, width: float, label: str, colour: str) -> None:
    screen.draw.rounded_rectangle((x, y, x + width, y + 38), 6, colour)
    screen.write(x + width / 2, y + 19, label, 17, "white", "mm")
