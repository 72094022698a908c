"""Decoding: an image as people really save it gives the picture that they see, or an error with its cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from seeing import encoded, picture

import cera_wgpu as cw
from cera_wgpu.llm.vision import decoding

CLEAN = picture(0, 40, 30)
PIXELS = np.asarray(CLEAN)


def seen(given):
    return np.asarray(decoding.picture(given))


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_formats(format):
    assert np.array_equal(seen(encoded(CLEAN, format, lossless=True)), PIXELS)


@pytest.mark.parametrize(
    ("orientation", "turn"), [(6, Image.ROTATE_90), (3, Image.ROTATE_180), (2, Image.FLIP_LEFT_RIGHT)]
)
def test_a_phones_jpeg_is_turned_upright(tmp_path, orientation, turn):
    (exif := Image.Exif())[0x0112] = orientation
    (tmp_path / "a.jpg").write_bytes(
        data := encoded(CLEAN.transpose(turn), "JPEG", exif=exif, quality=100, subsampling=0)
    )
    with Image.open(tmp_path / "a.jpg") as opened:
        for given in data, opened:
            np.testing.assert_allclose(seen(given), PIXELS, atol=5)


def test_what_is_transparent_becomes_white():
    alpha = np.zeros((30, 40, 1), np.uint8)
    alpha[:10], alpha[10:20] = 255, 51
    for colours in PIXELS, PIXELS[..., :1]:
        data = encoded(Image.fromarray(np.dstack([colours, alpha])))
        expected = colours * (alpha / 255) + 255 - alpha
        np.testing.assert_allclose(seen(data), np.broadcast_to(expected, PIXELS.shape), atol=1)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_colour(format):
    (image := Image.frombytes("P", (3, 1), bytes([0, 1, 2]))).putpalette([200, 0, 0, 0, 0, 0, 0, 0, 90])
    assert seen(encoded(image, format, transparency=1)).tolist() == [[[200, 0, 0], [255] * 3, [0, 0, 90]]]


def test_cmyk():
    np.testing.assert_allclose(seen(encoded(CLEAN.convert("CMYK"), "JPEG", quality=100)), PIXELS, atol=4)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_keeps_its_shades(format):
    data = encoded(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), format)
    assert np.array_equal(seen(data), PIXELS[..., :1].repeat(3, 2))


@pytest.mark.parametrize("side", [8001, 10000, 60000])
def test_a_huge_image_is_refused_before_it_is_decoded(monkeypatch, recwarn, side):
    data = bytearray(encoded(CLEAN))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(cw.LimitError, match="64,000,000 pixels at most"):
        seen(bytes(data))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "none of PNG, JPEG.*ftypheic"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "none of PNG"),
        (encoded(CLEAN)[:150], "truncated"),
        (PIXELS, "got a ndarray"),
    ],
    ids=["empty", "heic", "eps", "cut", "array"],
)
def test_what_is_no_image(given, cause):
    with pytest.raises(cw.FormatError, match=cause):
        seen(given)


def test_data_urls_as_programs_write_them():
    data = encoded(CLEAN)
    spellings = base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    for digits in *spellings, base64.b64encode(data).replace(b"+", b"%2B"):
        for start in "data:image/png;base64,", "DATA:;BASE64,", "data:image/jpeg;charset=utf-8;base64,":
            assert decoding.url_bytes(start + digits.decode()) == data
    with pytest.raises(cw.FormatError, match="not valid base64"):
        decoding.url_bytes("data:image/png;base64,<your image>")


def test_no_other_url_is_opened(tmp_path):
    CLEAN.save(path := tmp_path / "a.png")
    for url in path.as_uri(), str(path), "https://images.invalid/a.png":
        with pytest.raises(cw.FormatError, match="none is ever fetched"):
            decoding.url_bytes(url)
    for given, cause in (
        (path.as_uri(), "ever fetched"),
        (tmp_path, "folder"),
        (tmp_path / "b.png", "No such file"),
    ):
        with pytest.raises(cw.FormatError, match=cause):
            decoding.file_bytes(given)
