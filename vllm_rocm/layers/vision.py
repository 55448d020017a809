"""What a family that takes images must say. Its processor and its tower are transformers' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.weights.checkpoint import Checkpoint

Options = Mapping[str, Any]  # of the processor
Arrays = dict[str, NDArray[Any]]
Spell = Callable[[int], str]  # the text of a token
Rotate = Callable[[Tensor, Tensor, Tensor], None]  # [tokens, heads, size] in place, by cos and sin
# They concern videos, or choose among implementations.
_IGNORED_OPTIONS = ("fps", "do_sample_frames", "num_frames", "videos_kwargs", "use_fast")


class Processed(NamedTuple):
    pixels: Arrays  # all that `encode` needs. Colours are bytes, which the device normalizes.
    tokens: int
    grid: tuple[int, int] = (0, 0)  # the rows and columns of its tokens, or of its tiles


def projected(patches: Tensor, convolution: Any) -> Tensor:
    """The convolution covers a patch at once. As a product it is faster, and compiles nothing."""
    return torch.nn.functional.linear(patches, convolution.weight.flatten(1), convolution.bias)


def siglip(model: Any, tiles: Tensor) -> Tensor:
    """Tiles are whole, so they need no mask, for which the tower would wait for the device."""
    first, size = model.embeddings, model.config.patch_size
    patches = tiles.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(3)
    x = projected(patches.flatten(1, 2), first.patch_embedding) + first.position_embedding.weight
    hidden: Tensor = model.post_layernorm(model.encoder(x).last_hidden_state)
    return hidden


class Vision(ABC):
    """Only settings, which any process can hold. The weights are in a tower that it builds."""

    PROCESSOR: ClassVar[str]  # its name in transformers
    OPTIONS: ClassVar[tuple[str, ...]] = ()  # those of the processor that callers may set
    ON_HOST: ClassVar[tuple[str, ...]] = ()  # the arrays that the tower reads as Python's numbers
    MAX_ASPECT: ClassVar[int] = 2**31  # a narrower image is padded
    JOINS: ClassVar[bool] = False  # `encode` takes the arrays of several images, end to end
    IS_FRAMED: ClassVar[bool] = False  # the model treats the token on either side as the image's
    OTHER_MARK: ClassVar[str] = ""  # a text of several tokens that prompts may have for the mark
    two_way = False  # an image's tokens see each other both ways, in some layers
    axes: list[int] | None = None  # for each rotary frequency: time, height or width

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        """`config` is the whole model's, and `settings` are those in its processor's files."""
        self.config, self.settings, self.context = config, settings, context
        self.token: int = config.image_token_id
        self.width: int = config.text_config.hidden_size  # of what `encode` returns
        self.options = self.checked(options)

    @classmethod
    def config_of(cls, values: dict[str, Any]) -> Any:
        """From the values of config.json."""
        return transformers.CONFIG_MAPPING[values["model_type"]](**values)

    @classmethod
    def text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Those values, with a `text_config` that one of the engine's families reads."""
        return values

    @staticmethod  # noqa: B027
    def rearrange(checkpoint: Checkpoint) -> None:
        """Give the tower's tensors the names that they have in `parts`."""

    @cached_property
    def processor(self) -> Any:
        return getattr(transformers, self.PROCESSOR)(**self.settings)

    def checked(self, given: Options) -> dict[str, Any]:
        given = dict(given)
        if isinstance(given.get("images_kwargs"), Mapping):
            given |= given.pop("images_kwargs")
        given = {name: value for name, value in given.items() if value is not None}
        return checks.known_options(given, self.OPTIONS, _IGNORED_OPTIONS, {})

    def preprocessed(self, image: Any, **options: Any) -> Any:
        plain = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
        options["do_resize"] = True  # whatever the files say, since it bounds the tokens
        return self.processor(np.asarray(image), return_tensors="np", **plain, **options)

    def normalized(self, colours: Tensor, dtype: torch.dtype) -> Tensor:
        """What the processor would have made of bytes whose second axis is the channel."""
        processor = self.processor
        x = colours.float().mul_(processor.rescale_factor if processor.do_rescale else 1)
        if processor.do_normalize:
            means, spreads = (
                np.resize(each, 3) for each in (processor.image_mean, processor.image_std)
            )
            for channel, mean, spread in zip(x.unbind(1), means, spreads, strict=True):
                channel.sub_(mean).div_(spread)
        return x.to(dtype)

    def mark(self) -> int:
        """The token that stands for a whole image in a prompt."""
        return self.token

    def placeholder(self, spell: Spell) -> str:
        """What a chat template writes for an image."""
        return spell(self.mark())

    def text(self, spell: Spell, tokens: int, grid: tuple[int, int]) -> str:
        """What takes the mark's place."""
        return spell(self.token) * tokens

    def largest(self) -> tuple[tuple[int, int], Options]:
        """The size and the options of the image that takes the most memory. They bound requests."""
        return (1024, 1024), self.options

    @property
    def largest_tokens(self) -> int:
        return min(self.most_tokens(self.largest()[1]), self.context)

    def speed_up(self, tower: torch.nn.Module, rotation: Callable[[int, int], Rotate]) -> None:  # noqa: B027
        """`rotation` gives the engine's kernel for so many heads of a size."""

    @abstractmethod
    def most_tokens(self, options: Options) -> int:
        """Of any image. It refuses bad values, since nothing may be processed with them."""

    @abstractmethod
    def processed(self, image: Any, options: Options) -> Processed:
        """Of a PIL image in RGB. Any thread may call it."""

    @abstractmethod
    def parts(self) -> dict[str, torch.nn.Module]:
        """The tower, by the first word of its tensors' names."""

    @abstractmethod
    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """[tokens, width]"""
