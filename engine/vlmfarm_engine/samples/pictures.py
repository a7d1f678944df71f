"""Decodes a picture's file to what a person sees in it."""

import hashlib
import io
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.versions import code_version

MAX_PICTURE_BYTES = 128 * 2**20
MAX_PIXELS = 100_000_000
LONGEST_SIDE = 2048
SHORTEST_SIDE = 32
MAX_ASPECT = 16
# Some of Pillow's other readers run outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")


class UnreadablePictureError(Exception):
    """Its text goes on from "the picture"."""


@dataclass(frozen=True)
class StoredPicture:
    file: Path
    digest: str

    def open(self) -> Image.Image:
        return decode(self.file.read_bytes())


def keep_picture(content: bytes, cache: Cache) -> StoredPicture:
    """The cache keeps a copy, so that the digest stays true whatever becomes of the user's file."""
    check_size(len(content))

    def store(folder: Path) -> None:
        image = decode(content)
        (folder / "digest").write_text(content_key(image.size, hashlib.sha256(image.tobytes()).hexdigest()))
        (folder / "picture").write_bytes(content)

    folder = cache.entry("pictures", content_key(code_version(__name__), hashlib.sha256(content).hexdigest()), store)
    return StoredPicture(folder / "picture", (folder / "digest").read_text())


def check_size(size: int) -> None:
    if size > MAX_PICTURE_BYTES:
        raise UnreadablePictureError(f"is larger than the limit of {MAX_PICTURE_BYTES >> 20} MiB")


def decode(content: bytes) -> Image.Image:
    """Upright, in 8-bit sRGB, on white, and of a size and shape that every processor takes."""
    too_large = UnreadablePictureError(f"has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            ImageOps.exif_transpose(image, in_place=True)
            image = _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise UnreadablePictureError(f"is unreadable: it is none of {', '.join(_FORMATS)}") from error
    except UnreadablePictureError, MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise nearly anything on a damaged file
        raise UnreadablePictureError(f"is unreadable: {error}") from error
    return _fit(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken profile too
            space = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(space):
                image = (
                    ImageCms.profileToProfile(image, space, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    import numpy

    values = numpy.asarray(image)
    if image.mode == "F":
        values = numpy.nan_to_num(values)
        grey = (values * 255 if values.max() <= 1 else values).round().clip(0, 255)
    elif image.mode == "I" and values.max() <= 255:
        grey = values.clip(0, 255)
    else:
        grey = values.clip(0, 65535) >> 8
    result = Image.fromarray(grey.astype(numpy.uint8))
    if (hidden := image.info.get("transparency")) is not None:
        result.paste(255, mask=Image.fromarray(values == hidden))
    return result


def _fit(image: Image.Image) -> Image.Image:
    scale = min(1.0, LONGEST_SIDE / max(image.size))
    if scale < 1:
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    least = max(SHORTEST_SIDE, math.ceil(max(image.size) / MAX_ASPECT))
    # A new picture also sheds the file's metadata, which could turn it again or leak into a report.
    canvas = Image.new("RGB", (max(least, image.width), max(least, image.height)), "white")
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas
