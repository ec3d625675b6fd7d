"""Images as people save them give the pixels that a person sees, or an error that names the cause."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from llamacore.images.decoding import Still

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = PIXELS[..., 0]


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def seen(source):
    return np.asarray(Still(source, "the image").pixels())


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    image = Image.fromarray(PIXELS)
    (path := tmp_path / "no extension").write_bytes(data := saved(image))
    url = "data:image/png;base64," + base64.encodebytes(data).decode()  # in lines
    arrays = PIXELS, PIXELS / 255, PIXELS.astype(np.int64), PIXELS.astype(np.uint16) * 257
    files = [saved(image, format, lossless=True) for format in ("WEBP", "BMP", "TIFF")]
    for source in (image, path, str(path), data, bytearray(data), url, *arrays, *files):
        assert (seen(source) == PIXELS).all()
        assert (seen(Still(source, "it").data_url()) == PIXELS).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_photos_are_turned_upright(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(Image.fromarray(PIXELS), format, exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert upright.shape[:2] == ((9, 6) if orientation > 4 else (6, 9))
        for source in (data, Image.open(io.BytesIO(data)), Still(data, "it").data_url()):
            assert np.array_equal(seen(source), upright)


def test_other_modes_become_rgb():
    grey, deep = np.dstack([GREY] * 3), Image.fromarray(GREY.astype(np.uint16) * 257)
    for source in (
        GREY,
        GREY[..., None],
        saved(Image.fromarray(GREY)),
        deep,
        saved(deep),
        saved(deep, "TIFF"),
    ):
        assert (seen(source) == grey).all()
    assert (seen(Image.fromarray(np.float32(GREY / 255))) == grey).all()
    assert (seen(saved(Image.fromarray(GREY > 127))) == 255 * (grey > 127)).all()
    assert (seen(saved(Image.fromarray(PIXELS).quantize(), "GIF")) == PIXELS).all()
    red = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    assert seen(red)[0, 0] == pytest.approx([255, 0, 0], abs=2)


def test_deep_tiffs_keep_their_tones():
    overshoot = np.float32([[0.5, 1.01], [-0.01, 0.2]])
    assert seen(saved(Image.fromarray(overshoot), "TIFF"))[..., 0].tolist() == [[128, 255], [0, 51]]
    inverted = saved(Image.fromarray(np.uint16([[0, 65535]])), "TIFF", tiffinfo={262: 0})
    assert seen(inverted)[..., 0].tolist() == [[255, 0]]


def test_transparent_parts_are_white():
    alpha = np.uint8([[0, 255, 128]])
    for channels in (1, 3):
        array = np.dstack([*[np.zeros_like(alpha)] * channels, alpha])
        for source in (array, saved(Image.fromarray(array))):
            assert seen(source)[0, :, 1].tolist() == [255, 0, 127]
    for image in (Image.new("P", (1, 1)), Image.new("L", (1, 1)), Image.fromarray(np.uint16([[0]]))):
        assert seen(saved(image, transparency=0)).tolist() == [[[255, 255, 255]]]


def test_a_later_change_to_the_source_does_not_show():
    array, image = PIXELS.copy(), Image.fromarray(PIXELS)
    stills = [Still(source, "it") for source in (array, image)]
    array[:] = 0
    image.paste("black", (0, 0, 9, 6))
    assert all((np.asarray(still.pixels()) == PIXELS).all() for still in stills)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ValueError, match="67,108,864"):
        Still(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "it")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is damaged, or is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not an image in one of the formats"),
        (saved(Image.fromarray(PIXELS))[:80], "cannot be decoded: .*truncated"),
        ("data:image/png;base64,a!b", "valid base64"),
        ("data:image/png,abcd", "valid base64"),
        ("https://images.invalid/cat.png", "fetches none"),
        (PIXELS.transpose(2, 0, 1), r"shape \(3, 6, 9\)"),
        (PIXELS[:0], "9 x 0 pixels"),
        (np.float32(PIXELS), "must be from 0 to 1"),
        (np.full((2, 2), np.nan), "must be from 0 to 1"),
        (7, "must be a PIL image"),
    ],
    ids=range(11),
)
def test_errors_name_the_image_and_the_cause(source, message):
    with pytest.raises((ValueError, TypeError), match=f"^the image .*{message}"):
        seen(source)
