"""Gives each image of a prompt its tokens. Its pixels are made later, when its turn is near."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vllm_rocm import checks
from vllm_rocm.media.pictures import Picture, picture_of
from vllm_rocm.plan import Image
from vllm_rocm.text.encoding import encode, encode_within, too_long

_REMEMBERED_SIZES, _REMEMBERED_PIXELS = 4096, 16


class PromptImage(NamedTuple):
    image: Image  # without its pixels
    picture: Picture
    options: str  # of the processor, as JSON
    pixel_bytes: int


class _Layout(NamedTuple):
    tokens: int
    grid: tuple[int, int]
    pixel_bytes: int


class ImagePrompts:
    """Any thread may call it."""

    def __init__(
        self,
        vision: Any,
        tokenizer: Any,
        context: int,
        limit: int,
        cached_images: int = _REMEMBERED_PIXELS,
    ) -> None:
        """`vision` is the model's, or says why it takes none."""
        self.vision, self._tokenizer, self._context, self.limit = vision, tokenizer, context, limit
        self._layouts: dict[tuple[tuple[int, int], str], _Layout] = {}
        self._processed = functools.lru_cache(cached_images)(self._process)

    def check_count(self, count: int) -> None:
        if count and isinstance(self.vision, str):
            raise ValueError(f"The prompt has an image. {self.vision}")
        if count > self.limit:
            raise ValueError(
                f"The prompt has {count} images, and limit_mm_per_prompt is {self.limit}"
            )

    @property
    def placeholder(self) -> str:
        return str(self.vision.placeholder(self._spelt))

    def _spelt(self, token: int) -> str:
        if (text := self._tokenizer.backend_tokenizer.id_to_token(token)) is None:
            raise ValueError(f"The tokenizer lacks the token {token}, which images need")
        return str(text)

    def expanded(self, prompt: Mapping[str, Any], *, add_special_tokens: bool) -> dict[str, Any]:
        prompt = dict(prompt)
        given = _images_in(prompt.pop("multi_modal_data", None) or {})
        options = prompt.pop("mm_processor_kwargs", None) or {}
        self.check_count(len(given))
        if not given:
            return prompt
        options, pictures, layouts, total = self._checked(options), [], [], 0
        for each in given:
            pictures.append(picture_of(each))
            layouts.append(self._layout(pictures[-1], options))
            if (total := total + layouts[-1].tokens) >= self._context:
                raise ValueError(f"{too_long(self._context)} at least {total} for its images")
        ids = self._with_their_tokens(prompt, layouts, add_special_tokens)
        places = np.flatnonzero(np.array(ids) == self.vision.token)
        if len(places) != total:
            raise ValueError(f"The prompt has a stray {self._spelt(self.vision.token)}")
        by_image = np.split(places, np.cumsum([each.tokens for each in layouts[:-1]], dtype=int))
        images = []
        for own, layout, picture in zip(by_image, layouts, pictures, strict=True):
            image = self._image(own, layout, picture, options)
            images.append(PromptImage(image, picture, options, layout.pixel_bytes))
        first, last = images[0].image, images[-1].image
        overruns = first.start < 0 or last.end + self.vision.two_way > len(ids)
        if overruns or not all(self._has_its_frame(ids, each.image) for each in images):
            raise ValueError(f"The prompt must mark each image as {self.placeholder}")
        return prompt | {"prompt_token_ids": ids, "images": images}

    def _has_its_frame(self, ids: list[int], image: Image) -> bool:
        if not self.vision.IS_FRAMED:
            return True
        found = [*ids[image.start : image.start + 2], *ids[image.end - 1 : image.end]]
        return "".join(map(self._spelt, found)) == self.placeholder

    def with_pixels(self, each: PromptImage) -> Image:
        return replace(each.image, pixels=self._processed(each.picture, each.options).pixels)

    def _checked(self, given: Any) -> str:
        if not isinstance(given, Mapping):
            raise checks.invalid("mm_processor_kwargs", "an object", given)
        vision = self.vision
        options = vision.checked(given)
        wanted, most = vision.most_tokens(options), vision.most_tokens(vision.largest()[1])
        if wanted > most:
            raise ValueError(
                f"With these mm_processor_kwargs an image could take {wanted} tokens, but memory "
                f"is set aside for {most}. Give them to the engine at its start."
            )
        return json.dumps(options, sort_keys=True, default=int)

    def _process(self, picture: Picture, options: str) -> Any:
        image, (width, height) = picture.rgb(), picture.size
        if (least := -(-max(width, height) // self.vision.MAX_ASPECT)) > min(width, height):
            from PIL import ImageOps

            border = (0, 0, max(0, least - width), max(0, least - height))
            image = ImageOps.expand(image, border, "white")
        return self.vision.processed(image, json.loads(options))

    def _layout(self, picture: Picture, options: str) -> _Layout:
        """Only the size decides it, so a large job of like images starts at once."""
        if (layout := self._layouts.get(key := (picture.size, options))) is None:
            pixels, tokens, grid = self._processed(picture, options)
            layout = _Layout(tokens, grid, sum(each.nbytes for each in pixels.values()))
            if len(self._layouts) >= _REMEMBERED_SIZES:
                self._layouts.clear()
            self._layouts[key] = layout
        return layout

    def _with_their_tokens(
        self, prompt: Mapping[str, Any], layouts: list[_Layout], special: bool
    ) -> list[int]:
        """Ids that have them already, as transformers' processor leaves them, stay as they are."""
        vision, tokenizer = self.vision, self._tokenizer
        mark, total = vision.mark(), sum(each.tokens for each in layouts)
        if (given := prompt.get("prompt_token_ids")) is None:
            text = checks.text("prompt", prompt.get("prompt"))
            given = encode_within(tokenizer, text, self._context, add_special_tokens=special)
        ids = [
            checks.integer("A token id", t, 0, 2**31)
            for t in checks.items("prompt_token_ids", given)
        ]
        if vision.OTHER_MARK:
            ids = _replaced(
                ids, encode(tokenizer, vision.OTHER_MARK, add_special_tokens=False), mark
            )
        if ids.count(vision.token) == total > len(layouts):
            return ids
        if (marks := ids.count(mark)) != len(layouts):
            raise ValueError(
                f"The prompt has {len(layouts)} images, but {marks} of the mark {self._spelt(mark)}"
            )
        found: list[int] = []
        start = 0
        for layout in layouts:
            at, text = ids.index(mark, start), vision.text(self._spelt, layout.tokens, layout.grid)
            found, start = found + ids[start:at], at + 1
            # Unless a marker parts them, blanks beside it merge with it, as they would in a text.
            if text[0] != "<" and (before := self._blanks(found[-1:])):
                found, text = found[:-1], before + text
            if text[-1] != ">" and (after := self._blanks(ids[start : start + 1])):
                start, text = start + 1, text + after
            found += encode(tokenizer, text, add_special_tokens=False)
        return found + ids[start:]

    def _blanks(self, ids: list[int]) -> str:
        """Their text, if it is nothing else."""
        text = str(self._tokenizer.decode(ids))
        return "" if text.strip() else text

    def _image(self, places: Any, layout: _Layout, picture: Picture, options: str) -> Image:
        vision, frame = self.vision, self.vision.IS_FRAMED
        start, end = int(places[0]) - frame, int(places[-1]) + 1 + frame
        if vision.axes and places[-1] - places[0] >= layout.tokens:
            raise ValueError("The tokens of an image must stand together in the prompt")
        digest = hashlib.sha256(picture.digest + options.encode()).digest()
        lag = layout.tokens - max(layout.grid) if vision.axes else 0
        return Image(start, end, digest, places, vision.two_way, layout.grid[1], lag)


def _replaced(ids: list[int], old: list[int], new: int) -> list[int]:
    found = []
    for token in ids:
        found.append(token)
        if found[-len(old) :] == old:
            found[-len(old) :] = [new]
    return found


def _images_in(data: Any) -> list[Any]:
    if not isinstance(data, Mapping):
        raise checks.invalid("multi_modal_data", 'a dict, such as {"image": ...}', data)
    for kind, given in data.items():
        if kind != "image" and given is not None and not (isinstance(given, list) and not given):
            raise ValueError(f"multi_modal_data may hold only images, and not {kind}")
    if getattr(images := data.get("image"), "ndim", 0) == 4:  # a batch
        images = [*data["image"]]
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
