"""What the drawings share: a sheet to write on, and colours."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

COLOURS = ("#1f77b4", "#e8710a", "#2e9e44", "#d62728", "#8456b8", "#12a5b5", "#a9802a", "#d6529b")
INK, FAINT = "#202124", "#c9ccd1"


class Canvas:
    def __init__(self, width: int, height: int, background: str = "white", ink: str = INK) -> None:
        self.image = Image.new("RGB", (width, height), background)
        self.draw = ImageDraw.Draw(self.image)
        self.width, self.height, self.ink = width, height, ink

    def write(self, x: float, y: float, text: str, size: int, colour: str | None = None, anchor: str = "la") -> None:
        self.draw.text((x, y), text, colour or self.ink, _font(size), anchor)

    def paragraph(self, x: float, y: float, width: float, text: str, size: int, colour: str | None = None) -> float:
        """Returns where the next line would start."""
        for line in wrap(text, size, width):
            self.write(x, y, line, size, colour)
            y += size * 1.35
        return y


def wrap(text: str, size: int, width: float) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and _font(size).getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """The font inside Pillow, so that every machine draws the same."""
    return ImageFont.load_default(size)
