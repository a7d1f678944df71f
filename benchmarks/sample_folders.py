"""Folders of pictures with a metadata.jsonl, which both tools can be given."""

import json
import random
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from PIL import Image

from vlmfarm_engine.samples.builtin import Purpose, builtin_samples
from vlmfarm_engine.samples.builtin.canvas import SERIF, SERIF_BOLD, Canvas

Row = dict[str, Any]
"""`image`, `question` and perhaps `answer`."""

_STATIONS = ("Ashby", "Birchover", "Coldstream", "Denholm", "Elmswell", "Foxton", "Garsdale", "Hexworth", "Inchmore")
_NOTICES = (
    "Train {number} leaves {station} at {hour}:{minute} and stops at {other} on request.",
    "Platform {digit} at {station} is closed until {hour}:{minute} while the roof is mended.",
    "Season tickets between {station} and {other} now cost {number} crowns a year.",
    "Passengers for {other} should change at {station} and allow {minute} minutes.",
    "The night service carried {number} people in week {minute}, most of them to {other}.",
    "Lost luggage from coach {digit} is kept at {station} for {hour} weeks.",
    "A signal fault near {other} delayed {digit} trains by up to {minute} minutes.",
)


def read_folder(folder: Path) -> Iterator[Row]:
    for row in map(json.loads, (folder / "metadata.jsonl").read_text(encoding="utf-8").splitlines()):
        yield row | {"image": Image.open(folder / row["file_name"]).convert("RGB")}


def write_folder(folder: Path, rows: Iterable[Row], size: int) -> None:
    folder.mkdir(parents=True)
    with (folder / "metadata.jsonl").open("w", encoding="utf-8") as table:
        for index, row in enumerate(islice(rows, size)):
            row.pop("image").save(folder / f"{index}.png", compress_level=1)
            print(json.dumps(row | {"file_name": f"{index}.png"}), file=table)


def model_inputs(processor: Any, row: Row) -> dict[str, Any]:
    content = [{"type": "image"}, {"type": "text", "text": row["question"]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(processor(text=text, images=[row["image"]], return_tensors="pt"))


def mixed_pictures(purpose: Purpose) -> Iterator[Row]:
    """Photos, documents, charts and screenshots. No photo and no topic serves two purposes."""
    for sample in builtin_samples(purpose):
        if sample.pictures:
            yield {"image": sample.pictures[0].open(), "question": sample.question}


def labelled_pages(purpose: Purpose) -> Iterator[Row]:
    """Railway notices, with their words as the answer."""
    for number in count():
        chance = random.Random(f"{purpose} {number}")
        page, top = Canvas(1240, 1754, face=SERIF), 240.0
        texts = [f"Notices for {chance.choice(_STATIONS)} Station"]
        page.write(130, 140, texts[0], 44, face=SERIF_BOLD)
        for _ in range(3):
            texts.append(" ".join(_filled(notice, chance) for notice in chance.sample(_NOTICES, 3)))
            top = page.paragraph(130, top, 980, texts[-1], 27) + 30
        yield {"image": page.image, "question": "Convert this page to docling.", "answer": " ".join(texts)}


def _filled(notice: str, chance: random.Random) -> str:
    station, other = chance.sample(_STATIONS, 2)
    ranges = {"number": (100, 9999), "hour": (5, 23), "minute": (10, 52), "digit": (2, 9)}
    return notice.format(station=station, other=other, **{name: chance.randint(*own) for name, own in ranges.items()})
