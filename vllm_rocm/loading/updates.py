"""New weights for a model that runs: by name, in place, and one tensor at a time."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.plain import Indices, Plain
from vllm_rocm.loading import loader, tensor_names
from vllm_rocm.loading.context import dialect_for
from vllm_rocm.loading.saved_names import SavedNames
from vllm_rocm.loading.tied_samples import TiedSamples
from vllm_rocm.models.registry import family_of
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.dialects.base import Entry
from vllm_rocm.weights.table import WeightTable

_Entries = dict[str, Entry]
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LAYER = re.compile(r"(?:model\.)?layers\.(\d+)\.")


class WeightUpdates:
    def __init__(self, config: EngineConfig, table: WeightTable) -> None:
        self._config, self._table, self._family = config, table, family_of(config.model)
        self._is_quantized = dialect_for(config).is_stored
        self._saved_names = SavedNames(config.model.hf_config)
        self._spare = re.compile(tensor_names.spare_pattern(self._family))
        self._embedding = f"{self._family.EMBEDDING}.weight"
        self._head = f"{self._family.HEAD}.weight"
        self._both_names = {self._embedding, self._head}
        self._is_tied = not (config.model.pooling or table.targets.keys() >= self._both_names)
        self.tied_samples = TiedSamples(self._both_names)

    def sent_by_trainers(self) -> set[str]:
        """The text model's matrices. Trainers may leave out buffers, a tower and a draft head."""
        targets = self._table.targets
        matrices = {n for n, each in targets.items() if each.projection and n.endswith(".weight")}
        return matrices - {*tensor_names.of_draft_head(self._family, targets)}

    def load(self, name: str, tensor: Tensor) -> None:
        """If it is refused, nothing has changed."""
        if tensor.is_meta or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{name} must be a whole tensor, not a DTensor or a meta tensor")
        self._refuse_if_kv_is_exchanged()
        entries = self._entries_of(name, tensor.detach())
        for own in entries:
            encoding = self._table.targets[own].parameter.encoding
            types = (torch.int32, torch.int64) if isinstance(encoding, Indices) else _FLOATS
            if tensor.dtype not in types:
                raise ValueError(f"{name} has the type {tensor.dtype}, but needs one of {types}")
            narrow = getattr(encoding, "narrow", encoding)
            if self._is_quantized and not isinstance(narrow, Plain | Fp8):
                raise ValueError(
                    f"{name} is {encoding.label} in the model's files, and new weights cannot be "
                    "quantized to that. Start from a checkpoint that is not quantized."
                )
        if self._is_tied:
            was_discarded_by_sleep = not self._table.discarded.isdisjoint(self._both_names)
            if was_discarded_by_sleep:
                self.tied_samples.clear()
            self.tied_samples.check(tensor_names.name_in_text_model(name), tensor.detach())
        for own, entry in entries.items():
            self._table.load(own, entry.read())

    def load_files(self, folder: str | None) -> None:
        """Another folder's of the same shape, or by default the files that were last loaded."""
        self.tied_samples.clear()
        config = self._config
        if folder is not None:
            self._refuse_if_kv_is_exchanged()
            if self._is_quantized:
                raise ValueError("A quantized checkpoint can only be reloaded from its own files")
            kind = "auto" if config.args.load_format == "dummy" else config.args.load_format
            args = replace(config.args, model=folder, revision=None, load_format=kind)
            config = replace(config, args=args)
        if (checkpoint := loader.open_checkpoint(config)) is None:
            self._table.randomize()
            return
        has_both = checkpoint.entries.keys() >= self._both_names
        if self._is_tied and has_both and not checkpoint.equal(self._embedding, self._head):
            raise ValueError(f"The head is tied here, but not in {checkpoint.origin}")
        checkpoint.entries = self._as_tied(checkpoint.entries)
        loader.fill(config.model, checkpoint, self._table)
        self._config = config

    def _refuse_if_kv_is_exchanged(self) -> None:
        if self._config.args.kv_transfer_config is not None:
            raise ValueError("With kv_transfer_config, other servers rely on the start's weights")

    def _entries_of(self, name: str, tensor: Tensor) -> _Entries:
        """What this rank loads of it, by the table's names."""
        table, fault, is_spare = self._table, "", False
        is_head = name in (self._head, "score.weight")
        if is_head and self._config.model.pooling and name not in table.targets:
            return {}  # the model only embeds
        for entries in map(self._as_tied, self._readings(name, tensor)):
            own = {key: entry for key, entry in entries.items() if key in table.targets}
            others = entries.keys() - own.keys() - table.foreign
            unknown = sorted(key for key in others if not self._is_spare(key))
            if len(others) == len(entries):
                is_spare |= not unknown
                continue
            faults = [
                f"{key} has the shape {list(entry.shape)}, not {list(table.targets[key].shape)}"
                for key, entry in own.items()
                if entry.shape != table.targets[key].shape
            ] + [f"{key} is unexpected" for key in unknown]
            if not faults:
                return own
            fault = fault or faults[0]
        if fault or not is_spare:
            raise ValueError(fault or f"{name} is unexpected: the model has no such weight")
        return {}

    def _readings(self, name: str, tensor: Tensor) -> Iterator[_Entries]:
        """What it may stand for. One tensor tells less about its spelling than a checkpoint."""
        model = self._config.model
        if (in_tower := tensor_names.name_in_tower(name)) is not None:
            alone = _alone(in_tower, tensor)
            yield loader.tower_entries(model.vision, alone) if model.vision else {}
            return
        name = tensor_names.name_in_text_model(name)
        if model.is_fallback and (name in self._table.targets or name in self._both_names):
            yield _alone(name, tensor).entries  # rearranging would build the model
        yield self._rearranged({name: tensor})
        yield self._rearranged({f"{self._family.BASE}.{name}": tensor})
        # Some stacks of experts are published with their inputs first. A square one hides that.
        if ".experts." in name and tensor.ndim == 3 and tensor.shape[2] != 2 * tensor.shape[1]:
            yield self._rearranged({name: tensor.mT})
        if saved := self._saved_names.as_saved(name, tensor):
            yield self._rearranged(saved)

    def _rearranged(self, tensors: dict[str, Tensor]) -> _Entries:
        entries: _Entries = {}
        for name, tensor in tensors.items():
            self._family.rearrange(alone := _alone(name, tensor), self._config.model.hf_config)
            entries |= alone.entries
        return entries

    def _as_tied(self, entries: _Entries) -> _Entries:
        """A tied table may come under either name, and has the one that the start found."""
        embedding, head = self._embedding, self._head
        if embedding in entries and embedding not in self._table.targets:
            entries[head] = entries.pop(embedding)
        elif self._is_tied and head in entries and embedding in self._table.targets:
            entries.setdefault(embedding, entries.pop(head))
        return entries

    def _is_spare(self, name: str) -> bool:
        if self._spare.search(name) or tensor_names.OTHER_TOWERS.match(name):
            return True
        if not (pattern := self._family.DRAFT_HEAD):
            return False
        layer = _LAYER.match(name)  # some draft heads are numbered after the last layer
        is_beyond = layer is not None and int(layer[1]) >= self._config.model.shape.num_layers
        return is_beyond or bool(re.match(pattern, name))


def _alone(name: str, tensor: Tensor) -> Checkpoint:
    return Checkpoint({name: Entry(tuple(tensor.shape), "", lambda: tensor)}, "the new weights")
