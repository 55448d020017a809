"""An image that is known to decode."""

import hashlib
import io
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

MAX_BYTES, MAX_PIXELS, MAX_SIDE = 2**25, 2**26, 2**16
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none runs another program
_PIXEL_LIMITS = f"An image may have 1 to {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
_ORIENTATION = 0x0112
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # PIL's, by EXIF orientation
_reading = threading.Lock()  # prompts on several threads may share one open file


@dataclass(frozen=True)
class Picture:
    digest: bytes
    size: tuple[int, int] = field(compare=False)  # width and height, as it is shown
    _stored: Any = field(compare=False, repr=False)  # a file's bytes, or an array of RGBX

    def rgb(self) -> Any:
        """A PIL image of the caller's own."""
        if isinstance(self._stored, bytes):
            return _shown(_opened(self._stored))
        return _view_of(self._stored).convert("RGB")


_alive = WeakValueDictionary[bytes, Picture]()  # so that an image in many prompts is held once


def picture_of(given: Any) -> Picture:
    """Of a PIL image, a file's bytes, an array or a tensor. Later changes to it do not count."""
    from PIL import Image

    if isinstance(given, Picture):
        return given
    try:
        if isinstance(given, bytes | bytearray | memoryview):
            picture = _of_file(bytes(given))
        elif isinstance(given, Image.Image):
            with _reading:
                data = _file_behind(given)
            picture = _of_pixels(given) if data is None else _of_file(data)
        else:
            picture = _of_pixels(_from_array(given))
    except _Refusal as error:
        raise ValueError(str(error)) from None
    except Image.DecompressionBombError:
        raise ValueError(f"{_PIXEL_LIMITS}. This one has more") from None
    except Exception as error:  # decoders raise what they like
        why = str(error) or type(error).__name__
        raise ValueError(f"The image is cut short, damaged or closed: {why}") from None
    return _alive.setdefault(picture.digest, picture)


class _Refusal(Exception):
    """Unlike PIL's own errors, it is worded for the user."""


def _file_behind(image: Any) -> bytes | None:
    """If PIL has yet to read its pixels, they are the file's. Otherwise it is loaded."""
    _check_size(*image.size)
    is_unread = vars(image).get("_im", vars(image).get("im")) is None
    if is_unread and (file := getattr(image, "fp", None)):
        is_as_opened = not image.tell() and not image.decoderconfig  # neither `seek` nor `draft`
        if is_as_opened and file.seek(0, io.SEEK_END) <= MAX_BYTES:
            file.seek(0)
            return bytes(file.read())
    image.load()
    _orientation(image)  # PIL reads it once, and meanwhile tells other threads that there is none
    return None


def _of_file(data: bytes) -> Picture:
    from PIL import ImageFile

    if len(data) > MAX_BYTES:
        raise _Refusal(f"An image's file may have {MAX_BYTES >> 20} MiB. This one has more")
    if ImageFile.LOAD_TRUNCATED_IMAGES:  # the process that decodes it later may be stricter
        return _of_pixels(_opened(data))
    digest = hashlib.sha256(data).digest()
    if not (size := _proven_size(digest)):
        width, height = (image := _opened(data)).size
        is_reduced = image.draft(None, (1, 1))  # a JPEG then shows any damage in far less time
        shown = _shown(image).size
        if is_reduced:
            shown = (height, width) if _orientation(image) >= 5 else (width, height)
        size[:] = shown
    return Picture(digest, (size[0], size[1]), data)


@lru_cache(maxsize=4096)
def _proven_size(digest: bytes) -> list[int]:
    """Empty until the file has decoded. A conversation brings its images again with each turn."""
    return []


def _of_pixels(image: Any) -> Picture:
    image = _shown(image)
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    view = _view_of(pixels)
    view.readonly = 0
    view.paste(image)  # unlike `tobytes`, it lets other threads run
    digest = hashlib.sha256(b"%d %d " % image.size)  # no file of ours begins so
    digest.update(pixels.data)
    return Picture(digest.digest(), image.size, pixels)


def _view_of(pixels: Any) -> Any:
    from PIL import Image

    return Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)


def _opened(data: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (UnidentifiedImageError, KeyError):  # the second, if this PIL has no AVIF
        raise _Refusal(f"The file is damaged, or is none of {', '.join(FORMATS)}") from None
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _Refusal(f"{_PIXEL_LIMITS}. This one has {width} x {height}")


def _orientation(image: Any) -> int:
    with suppress(Exception):  # viewers pass over a damaged EXIF block too
        if (found := image.getexif().get(_ORIENTATION)) in _TRANSPOSES:
            return int(found)
    return 1


def _shown(image: Any) -> Any:
    """Upright, in RGB, and on white. It may be the image itself."""
    from PIL import Image

    image.load()  # first, since a TIFF turns itself as it loads
    if (orientation := _orientation(image)) > 1:
        image = image.transpose(_TRANSPOSES[orientation])
    if image.mode[0] in "IF":  # PIL would clip them to 255
        image = Image.fromarray(_in_eight_bits(np.asarray(image)))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _from_array(given: Any) -> Any:
    from PIL import Image

    if hasattr(given, "detach"):  # a tensor
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "buif":
        kinds = "a PIL image, a file's bytes, or an array or tensor of numbers"
        raise _Refusal(f"An image must be {kinds}, got {type(given).__name__}")
    array = given[..., None] if given.ndim == 2 else given
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, 2)
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise _Refusal(
            "An image's array must have a height, a width and up to 4 channels, got the shape "
            f"{given.shape}. Embeddings are not supported"
        )
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(_in_eight_bits(array[..., 0] if array.shape[2] == 1 else array))


def _in_eight_bits(array: Any) -> Any:
    if array.dtype == np.uint8:
        return array
    low, high, kind = float(array.min()), float(array.max()), array.dtype.kind
    if kind in "bf":
        white = 1 if high < 2 else 255  # resizing overshoots a little
    else:
        white = 65535 if high > 255 or (kind, array.itemsize) == ("u", 2) else 255
    if not -white / 4 <= low <= high <= white * 1.25:
        raise _Refusal(f"An image's values must lie in [0, {white}], got {low:g} to {high:g}")
    return (array * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
