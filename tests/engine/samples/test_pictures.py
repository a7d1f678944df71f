import struct
import zlib

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from tests.support.inputs import encoded, noise
from vlmfarm_engine.samples.pictures import UnreadablePictureError, decode

PHOTO = noise(0)
GREY = PHOTO.convert("L")
PALETTE = PHOTO.quantize(16)
DEEP = numpy.asarray(GREY).astype(numpy.uint16) * 257
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def turned(form, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), form, exif=exif, **options)


SAVED = {
    "webp": (encoded(PHOTO, "WEBP", lossless=True), PHOTO),
    "tiff": (encoded(PHOTO, "TIFF", compression="tiff_lzw"), PHOTO),
    "opaque alpha": (encoded(PHOTO.convert("RGBA")), PHOTO),
    "cmyk": (encoded(PHOTO.convert("CMYK"), "TIFF"), PHOTO),
    "srgb profile": (encoded(PHOTO, icc_profile=SRGB), PHOTO),
    "broken profile": (encoded(PHOTO, icc_profile=b"nonsense"), PHOTO),
    "turned png": (turned("PNG"), PHOTO),
    "turned webp": (turned("WEBP", lossless=True), PHOTO),
    "turned tiff": (turned("TIFF"), PHOTO),
    "palette": (encoded(PALETTE), PALETTE),
    "16-bit png": (encoded(Image.fromarray(DEEP)), GREY),
    "16-bit big-endian tiff": (encoded(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY),
    "32-bit tiff of 8-bit values": (encoded(GREY.convert("I"), "TIFF"), GREY),
    "float tiff": (encoded(Image.fromarray((DEEP / 65535).astype(numpy.float32)), "TIFF"), GREY),
}


@pytest.mark.parametrize("form", SAVED)
def test_lossless_forms_give_the_same_pixels(form):
    content, expected = SAVED[form]
    picture = decode(content)
    assert (picture.mode, picture.size, picture.info) == ("RGB", expected.size, {})
    assert picture.tobytes() == expected.convert("RGB").tobytes()


def test_jpeg_is_upright_and_its_cmyk_is_not_inverted():
    assert decode(turned("JPEG")).size == PHOTO.size
    cmyk = encoded(Image.new("RGB", (40, 40), (200, 30, 60)).convert("CMYK"), "JPEG")
    assert decode(cmyk).getpixel((9, 9)) == pytest.approx((200, 30, 60), abs=3)


def test_a_colour_profile_is_applied():
    swapped = SRGB.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))
    red = encoded(Image.new("RGB", (40, 40), (255, 0, 0)), icc_profile=swapped)
    assert decode(red).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=3)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("RGBA", (0, 0, 0, 128), {}, 127),
        ("LA", (0, 0), {}, 255),
        ("P", 0, {"transparency": 0}, 255),
        ("I;16", 0, {"transparency": 0}, 255),
    ],
)
def test_what_is_transparent_is_white(mode, colour, options, seen):
    assert decode(encoded(Image.new(mode, (40, 40), colour), **options)).getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize(
    ("size", "fitted"),
    [((6000, 3000), (2048, 1024)), ((30_000, 2), (2048, 128)), ((3, 640), (40, 640)), ((1, 1), (32, 32))],
)
def test_extreme_pictures_get_a_size_that_processors_take(size, fitted):
    picture = decode(encoded(Image.new("1", size)))
    assert picture.size == fitted
    assert picture.getextrema()[0][0] == 0


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = encoded(PHOTO)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(UnreadablePictureError, match="limit of 100,000,000 pixels"):
        decode(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_formats_that_need_an_outside_program_are_not_opened():
    with pytest.raises(UnreadablePictureError, match="none of PNG"):
        decode(encoded(PHOTO, "EPS"))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP", "GIF"]), st.floats(0, 0.9))
def test_a_picture_that_is_cut_off_is_never_read(form, share):
    content = encoded(PHOTO, form)
    with pytest.raises(UnreadablePictureError):
        decode(content[: int(len(content) * share)])
