"""Photos that ship inside scikit-image and scikit-learn. docs/samples.md credits each of them."""

import random

from PIL import Image, ImageOps

from vlmfarm_engine.samples.builtin.installed import installed_file

_SKIMAGE, _SKLEARN = "skimage/data/", "sklearn/datasets/images/"
# Those that reports show need no attribution. Everyday scenes come first, and twice.
PHOTOS = {
    "calibration": (
        *(_SKIMAGE + "coffee.png", _SKLEARN + "china.jpg", _SKIMAGE + "astronaut.png", _SKLEARN + "flower.jpg"),
        *(_SKIMAGE + "coins.png", _SKIMAGE + "hubble_deep_field.jpg", _SKIMAGE + "ihc.png"),
        *(_SKLEARN + "china.jpg", _SKIMAGE + "astronaut.png", _SKIMAGE + "coffee.png", _SKIMAGE + "brick.png"),
    ),
    "verification": tuple(
        _SKIMAGE + name
        for name in ("chelsea.png", "rocket.jpg", "camera.png", "retina.jpg", "rocket.jpg", "chelsea.png", "grass.png")
    ),
    "tuning": tuple(
        _SKIMAGE + name for name in ("clock_motion.png", "horse.png", "text.png", "cell.png", "gravel.png")
    ),
}


def crop_photo(purpose: str, number: int, chance: random.Random) -> Image.Image:
    """A photo is whole the first time, and another part of it after that."""
    photos = PHOTOS[purpose]
    name = photos[number % len(photos)]
    with Image.open(installed_file(name)) as file:
        photo = file.convert("RGB")
    if name in photos[:number]:
        width, height = (round(side * chance.uniform(0.5, 0.9)) for side in photo.size)
        left, top = chance.randint(0, photo.width - width), chance.randint(0, photo.height - height)
        photo = photo.crop((left, top, left + width, top + height))
        if chance.random() < 0.5:
            photo = ImageOps.mirror(photo)
    return photo
