from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from osrbench.data.image_io import decode_image, summarize_image

EXIF_ORIENTATION = 0x0112


def test_decode_image_applies_orientation_and_converts_to_rgb():
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    Image.new("CMYK", (4, 2)).save("rotated.jpg", exif=exif)
    image = decode_image(Path("rotated.jpg"))
    assert (image.size, image.mode) == ((2, 4), "RGB")


def test_decode_image_scales_16_bit_png():
    Image.new("I;16", (1, 1), 0x8000).save("deep.png")
    assert decode_image(Path("deep.png")).getpixel((0, 0)) == (128, 128, 128)


def test_decode_image_ignores_malformed_exif():
    Image.new("RGB", (4, 2)).save("camera.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff")
    assert decode_image(Path("camera.jpg")).size == (4, 2)


@pytest.mark.parametrize(("min_size", "expected"), [(None, (1600, 1200)), (224, (400, 300)), (256, (800, 600))])
def test_decode_image_reduces_large_jpeg(min_size, expected):
    Image.new("RGB", (1600, 1200)).save("large.jpg")
    assert decode_image(Path("large.jpg"), min_size).size == expected


def test_summarize_image_reads_200_megapixels():
    Image.new("L", (16_320, 12_240)).save("phone.jpg")
    assert summarize_image(Path("phone.jpg"))[:2] == (None, 16_320 * 12_240)


def test_decode_image_reads_heic():
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 40, 40))).save("phone.HEIC")
    assert decode_image(Path("phone.HEIC")).getpixel((5, 5)) == pytest.approx((200, 40, 40), abs=4)


def test_heic_without_extra_names_it(monkeypatch):
    monkeypatch.setattr("osrbench.data.image_io._get_formats", lambda: ["JPEG"])
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    assert "osrbench[heic]" in summarize_image(Path("phone.heic")).error


@pytest.mark.parametrize(("name", "mode", "value"), [("deep.pgm", "I;16", 0x8000), ("float.tiff", "F", 128 / 255)])
def test_decode_image_scales_deep_formats(name, mode, value):
    Image.new(mode, (1, 1), value).save(name)
    assert decode_image(Path(name)).getpixel((0, 0)) == (128, 128, 128)


def test_float_image_without_range_is_refused():
    Image.new("F", (1, 1), 3000.0).save("float.tiff")
    assert "no defined range" in summarize_image(Path("float.tiff")).error
