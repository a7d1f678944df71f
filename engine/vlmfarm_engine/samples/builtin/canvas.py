"""What the drawings share: a sheet to write on, typefaces and colours."""

import re
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from vlmfarm_engine.samples.builtin.installed import installed_file

COLOURS = ("#1f77b4", "#e8710a", "#2e9e44", "#d62728", "#8456b8", "#12a5b5", "#a9802a", "#d6529b")
INK, FAINT = "#202124", "#c9ccd1"

SANS = "the font inside Pillow"
SERIF, SERIF_BOLD, SERIF_ITALIC, TYPEWRITER = (
    f"matplotlib/mpl-data/fonts/ttf/{name}.ttf"
    for name in ("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmtt10")
)
JAPANESE = "matplotlib_fontja/fonts/ipaexg.ttf"

# Japanese has no spaces, and a line may break after any of its characters.
_UNBREAKABLE = re.compile(r"[\u3000-\u9fff][、。]?|[^\s\u3000-\u9fff]+\s*")


class Canvas:
    def __init__(self, width: int, height: int, background: str = "white", ink: str = INK, face: str = SANS) -> None:
        self.image = Image.new("RGB", (width, height), background)
        self.draw = ImageDraw.Draw(self.image)
        self.width, self.height, self.ink, self.face = width, height, ink, face

    def write(
        self,
        x: float,
        y: float,
        text: str,
        size: int,
        colour: str | None = None,
        anchor: str = "la",
        face: str | None = None,
    ) -> None:
        self.draw.text((x, y), text, colour or self.ink, _font(face or self.face, size), anchor)

    def paragraph(self, x: float, y: float, width: float, text: str, size: int, colour: str | None = None) -> float:
        """Returns where the next line would start."""
        for line in wrap(text, size, width, self.face):
            self.write(x, y, line, size, colour)
            y += size * 1.35
        return y


def wrap(text: str, size: int, width: float, face: str = SANS) -> list[str]:
    lines: list[str] = []
    for word in _UNBREAKABLE.findall(text):
        if lines and _font(face, size).getlength((lines[-1] + word).rstrip()) <= width:
            lines[-1] += word
        else:
            lines.append(word)
    return [line.rstrip() for line in lines]


@cache
def _font(face: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if face == SANS:
        return ImageFont.load_default(size)
    return ImageFont.truetype(installed_file(face), size, layout_engine=ImageFont.Layout.BASIC)
