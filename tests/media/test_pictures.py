import io
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from tests.support.image_files import noise, saved
from vllm_rocm.media.pictures import FORMATS, MAX_BYTES, picture_of

IMAGE = noise()
PIXELS = np.asarray(IMAGE)
FILES = {kind: saved(IMAGE, kind) for kind in FORMATS}


def opened(data):
    return Image.open(io.BytesIO(data))


def shown(given):
    picture = pickle.loads(pickle.dumps(picture_of(given)))
    image = picture.rgb()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image)


def in_every_form(data):
    (loaded := opened(data)).load()
    return map(shown, (data, opened(data), loaded))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(IMAGE, kind, exif=exif)
    expected = ImageOps.exif_transpose(opened(data)).convert("RGB")
    assert all(np.array_equal(each, expected) for each in in_every_form(data))


def palette_image(**info):
    (image := Image.new("P", (3, 2), 1)).putpalette([0, 0, 0, 10, 20, 30])
    image.info |= info
    return image


RED, BLUE = (Image.new("RGB", (3, 2), name) for name in ("red", "blue"))


@pytest.mark.parametrize(
    ("data", "color"),
    [
        (saved(Image.new("RGBA", (3, 2), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("RGBA", (3, 2)), "WEBP", lossless=True), (255, 255, 255)),
        (saved(Image.new("LA", (3, 2), (0, 51))), (204, 204, 204)),
        (saved(RED, transparency=(255, 0, 0)), (255, 255, 255)),
        (saved(palette_image()), (10, 20, 30)),
        (saved(palette_image(transparency=1)), (255, 255, 255)),
        (saved(palette_image(transparency=1), "GIF"), (255, 255, 255)),
        (saved(Image.new("L", (1, 1), 7)), (7, 7, 7)),
        (saved(Image.new("1", (9000, 1), 1)), (255, 255, 255)),
        (saved(Image.new("I;16", (3, 2), 257 * 100)), (100, 100, 100)),
        (saved(Image.new("I;16", (3, 2), 200)), (1, 1, 1)),
        (saved(Image.new("F", (3, 2), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("CMYK", (3, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(RED, "GIF", save_all=True, append_images=[BLUE]), (255, 0, 0)),
        (saved(RED, "PNG", save_all=True, append_images=[BLUE]), (255, 0, 0)),
        (saved(RED, exif=b"Exif\0\0damaged"), (255, 0, 0)),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else str(each),
)
def test_a_file_has_the_colors_that_a_viewer_shows(data, color):
    assert all((each == color).all() for each in in_every_form(data))


@pytest.mark.parametrize(
    "array",
    [
        *(PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS.astype("f4")),
        *(PIXELS.astype("i8"), PIXELS.astype("u2") * 257, PIXELS[::-1].copy()[::-1]),
        np.asarray(IMAGE.convert("RGBA")),
        torch.tensor(PIXELS),
        torch.tensor(PIXELS).permute(2, 0, 1).bfloat16().requires_grad_(),
    ],
)
def test_an_array_is_its_image(array):
    assert picture_of(array) == picture_of(IMAGE)
    assert np.array_equal(shown(array), PIXELS)


def test_what_looks_different_has_another_digest():
    (recolored := palette_image()).putpalette([0, 0, 0, 10, 20, 31])
    (turned := IMAGE.copy()).getexif()[0x0112] = 3
    images = [IMAGE, turned, palette_image(), recolored, palette_image(transparency=1)]
    images += [RED, RED.resize((2, 3)), FILES["JPEG"], FILES["GIF"]]
    assert len({*map(picture_of, images * 2)}) == len(images)


def test_later_changes_to_an_image_do_not_reach_its_picture():
    picture = picture_of(image := noise(seed=5))
    for each in (image, picture.rgb()):
        each.paste("red", (0, 0, 9, 9))
    assert np.array_equal(picture.rgb(), noise(seed=5))


def test_an_opened_file_stays_encoded_and_usable_and_is_held_once():
    image = opened(data := saved(Image.new("RGB", (500, 500), "red")))
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(picture_of, [image] * 20)
    assert all(each is first for each in others)
    assert len(pickle.dumps(first)) < len(data) + 300
    assert image.tile
    assert image.getpixel((0, 0)) == (255, 0, 0)


def test_what_was_done_to_an_opened_file_counts():
    (second := opened(saved(RED, "TIFF", save_all=True, append_images=[BLUE]))).seek(1)
    (painted := opened(saved(RED))).paste(BLUE)
    assert picture_of(second) == picture_of(painted) == picture_of(BLUE)
    (reduced := opened(FILES["JPEG"])).draft(None, (20, 12))
    assert picture_of(reduced).size == (20, 12)


def png_that_claims(width, height):
    head = b"IHDR" + struct.pack(">II", width, height) + FILES["PNG"][24:29]
    return FILES["PNG"][:12] + head + struct.pack(">I", zlib.crc32(head)) + FILES["PNG"][33:]


def closed():
    with opened(FILES["PNG"]) as image:
        image.close()
    return image


@pytest.mark.parametrize(
    ("make", "words"),
    [
        *((lambda data=data: data[: len(data) * 3 // 4], "damaged") for data in FILES.values()),
        (lambda: opened(FILES["PNG"][:999]), "cut short"),
        (closed, "closed"),
        (bytes, "none of JPEG"),
        (lambda: saved(IMAGE, "EPS"), "none of JPEG"),
        (lambda: opened(saved(IMAGE, "EPS")), "none of JPEG"),
        (lambda: bytes(MAX_BYTES + 1), "32 MiB"),
        (lambda: png_that_claims(9000, 9000), "67,108,864 pixels.*9000 x 9000"),
        (lambda: png_that_claims(60000, 60000), "67,108,864 pixels"),
        (lambda: png_that_claims(1, 70000), "on a side"),
        (lambda: Image.new("RGB", (0, 5)), "0 x 5"),
        (lambda: "cat.png", "got str"),
        (lambda: None, "got NoneType"),
        (lambda: torch.zeros(2, 9, 64), "Embeddings"),
        (lambda: PIXELS / 127 - 1, "must lie in"),
        (lambda: PIXELS * np.nan, "must lie in"),
    ],
)
def test_what_is_no_image_is_refused(make, words):
    given = make()
    with pytest.raises(ValueError, match=words):
        picture_of(given)


def test_a_cut_file_that_the_caller_lets_pass_decodes_anywhere(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        picture = picture_of(FILES["JPEG"][:-99])
    assert picture.rgb().size == IMAGE.size


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 900), st.integers(0, 255)))
def test_a_damaged_file_is_refused_at_once_or_never(kind, changes):
    data = bytearray(FILES[kind])
    for at, value in changes.items():
        data[at % len(data)] = value
    try:
        picture = picture_of(data)
    except ValueError:
        return
    assert picture.rgb().size == picture.size
