"""The spellings of a content part that holds an image: OpenAI's, vLLM's and transformers'."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_rocm import checks

# By a part's type, the fields that may hold its image.
IMAGE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path", "base64"),
}


def is_image_part(item: Any) -> bool:
    """A tool's record of an image, with a title beside its `url`, say, is none."""
    if not isinstance(item, Mapping):
        return False
    given = {key for key, each in item.items() if each is not None}
    fields = given.intersection(IMAGE_FIELDS.get(kind := str(item.get("type")), ()))
    return kind in fields or (bool(fields) and given <= {"type", "detail", "uuid", *fields})


def source_in(part: Mapping[str, Any]) -> Any:
    """A URL, or what `picture_of` takes."""
    fields = IMAGE_FIELDS[kind := part["type"]]
    if (field := next((name for name in fields if name in part), None)) is None:
        raise ValueError(f"A part of the type {kind} needs the field {' or '.join(fields)}")
    source = part[field]
    if field == "image_url":
        url = source.get("url") if isinstance(source, Mapping) else source
        return checks.text("The url of an image_url", url)
    if field == "path":
        return Path(str(source)).absolute().as_uri()
    return f"data:;base64,{checks.text(field, source)}" if field == "base64" else source
