"""An image that is known to decode."""

import hashlib
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Picture:
    digest: bytes
    size: tuple[int, int] = field(compare=False)  # width and height, as it is shown
    _image: Any = field(compare=False)

    def rgb(self) -> Any:
        """A PIL image."""
        return self._image.convert("RGB")


def picture_of(given: Any) -> Picture:
    if isinstance(given, Picture):
        return given
    digest = hashlib.sha256(repr((given.mode, given.size)).encode() + given.tobytes()).digest()
    return Picture(digest, given.size, given)
