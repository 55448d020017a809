"""Runs the tower, outside graphs, and gives a step what it needs of its prompts' images."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.layers.step_input import StepImages, StepInput
from vllm_rocm.layers.tower import Tower
from vllm_rocm.plan import Image, Plan
from vllm_rocm.worker.step_layout import Rows


def kept_tokens(config: EngineConfig) -> int:
    """The room for features: two of the largest images, and more if 1/200 of the memory allows."""
    vision = config.model.vision
    affordable = config.device.memory_bytes // 200 // (2 * vision.width)
    usual = min(affordable, 16 * config.scheduler.max_num_batched_tokens)
    return int(max(2 * vision.largest_tokens, usual))


class _Prompt(NamedTuple):
    images: list[Image]
    # [tokens up to the last image's end, axes]: what to add to the positions that text would have.
    moves: NDArray[np.int32] | None


class Images:
    def __init__(self, tower: Tower, capacity: int, device: torch.device) -> None:
        self.tower, self._device, vision = tower, device, tower.vision
        self.num_encoded, self._most_tokens = 0, vision.largest_tokens
        # A ring, whose oldest features make room. They are made again if they are still wanted.
        self._features = torch.empty(capacity, vision.width, dtype=tower.dtype, device=device)
        self._kept: dict[bytes, slice] = {}  # by digest
        self._next = 0
        self._prompts: dict[int, _Prompt] = {}  # by slot, until the last image is computed
        self._axes = vision.axes and torch.tensor(vision.axes, device=device)

    def forget(self) -> None:
        self._kept.clear()

    def for_step(self, plan: Plan, rows: Rows) -> Callable[[StepInput], None] | None:
        """What completes the step's input. None if all its tokens follow their prompts' images."""
        for slot in plan.releases if self._prompts else ():
            self._prompts.pop(slot, None)
        for new in plan.admissions:
            if new.images and new.computed < new.images[-1].end:
                moves = None if self._axes is None else _moves(new.images)
                self._prompts[new.slot] = _Prompt(new.images, moves)
        slots = rows.slots.tolist() if self._prompts else []
        if not (found := [row for row, slot in enumerate(slots) if slot in self._prompts]):
            return None
        ends = np.cumsum(rows.num_new)
        moves, ahead = np.zeros((ends[-1], 3), np.int32), np.zeros(ends[-1], np.int32)
        parts: list[tuple[Image, slice, NDArray[np.int64]]] = []
        covered = [np.arange(0)]
        for row in found:
            prompt, end = self._prompts[slot := slots[row]], int(rows.max_lens[row])
            first, shift = end - int(rows.num_new[row]), int(ends[row]) - end
            if prompt.moves is not None:
                own = prompt.moves[first:end]
                moves[first + shift :][: len(own)] = own
            for image in (each for each in prompt.images if each.start < end and first < each.end):
                some = slice(*np.searchsorted(image.places, [first, end]))
                parts.append((image, some, image.places[some] + shift))
                covered.append(np.arange(max(first, image.start), min(end, image.end)) + shift)
                ahead[parts[-1][2]] = _later_in_its_run(image.places)[some]
            if end >= prompt.images[-1].end:
                del self._prompts[slot]
        images = self._gathered(parts, np.concatenate(covered)) if parts else None

        def complete(step: StepInput) -> None:
            step.images = images
            if step.rotary_positions is not None:
                positions = step.rotary_positions + upload(moves, self._device)
                step.rotary_positions = positions[:, self._axes]
            if self.tower.vision.two_way and images is not None:
                counts = upload(ahead, self._device)
                for layer in step.layers:
                    layer.batch.ahead = counts

        return complete

    def _gathered(
        self, parts: list[tuple[Image, slice, NDArray[np.int64]]], covered: NDArray[np.int64]
    ) -> StepImages:
        tokens = np.concatenate([at for _, _, at in parts])
        features = self._features.new_empty(len(tokens), self._features.shape[1])
        targets = features.split([len(at) for _, _, at in parts])
        wanted: dict[bytes, list[tuple[Tensor, slice]]] = {}
        new: dict[bytes, Image] = {}
        for target, (image, some, _) in zip(targets, parts, strict=True):
            if place := self._kept.get(image.digest):
                target.copy_(self._features[place][some])  # now, for new ones may evict it
            else:
                wanted.setdefault(new.setdefault(image.digest, image).digest, []).append(
                    (target, some)
                )
        for batch in self._batches(new.values()):
            made = self.tower([each.pixels for each in batch])
            for image, own in zip(
                batch, made.split([len(each.places) for each in batch]), strict=True
            ):
                for target, some in wanted[image.digest]:
                    target.copy_(own[some])
                self._keep(image.digest, own)
        self.num_encoded += len(new)
        return StepImages(upload(tokens, self._device), features, upload(covered, self._device))

    def _batches(self, images: Iterable[Image]) -> list[list[Image]]:
        """One launch serves several. Together they take no more memory than the largest would."""
        batches: list[list[Image]] = []
        room = 0
        for image in images:
            if (room := room - len(image.places)) < 0 or not self.tower.vision.JOINS:
                batches.append([])
                room = self._most_tokens - len(image.places)
            batches[-1].append(image)
        return batches

    def _keep(self, digest: bytes, features: Tensor) -> None:
        if (count := len(features)) > len(self._features):
            return
        start = self._next if self._next + count <= len(self._features) else 0
        for other, place in list(self._kept.items()):
            if place.start < start + count and start < place.stop:
                del self._kept[other]
        self._kept[digest] = place = slice(start, start + count)
        self._features[place], self._next = features, place.stop


def _moves(images: list[Image]) -> NDArray[np.int32]:
    """An image's tokens go by row and column, and text resumes after the largest of those."""
    moves = np.empty((images[-1].end, 3), np.int32)
    to_come, done = sum(image.lag for image in images), 0
    for image in images:
        first, index = int(image.places[0]), np.arange(len(image.places))
        moves[done:first] = to_come
        row, column = np.divmod(index, image.columns)
        moves[image.places] = (
            np.stack([0 * index, row, column], axis=1) + (to_come - index)[:, None]
        )
        to_come, done = to_come - image.lag, first + len(index)
    moves[done:] = 0
    return moves


def _later_in_its_run(places: NDArray[np.int64]) -> NDArray[np.int64]:
    lasts = places[np.append(np.diff(places) > 1, True)]
    return np.asarray(lasts[np.searchsorted(lasts, places)] - places)
