"""What each layer keeps in the KV cache, and the sizes that follow from that."""

from collections import Counter
from dataclasses import dataclass

from vllm_rocm.config import DTYPE_BYTES


@dataclass(frozen=True)
class CacheNeed:
    """One layer's, on one rank."""

    kv_heads: int
    head_size: int
    dtype: str  # as torch names it
    block_size: int
    model_kv_heads: int = 1  # of all ranks. If the ranks are more, several hold the same head.
    for_drafts: bool = False  # another server's KV does not cover it

    @property
    def is_scaled(self) -> bool:
        return self.dtype not in DTYPE_BYTES

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size * DTYPE_BYTES.get(self.dtype, 1)

    def shape(self, blocks: int) -> tuple[int, ...]:
        """Keys, then values."""
        return 2, blocks, self.kv_heads, self.block_size, self.head_size


@dataclass(frozen=True)
class CacheLayout:
    """A block holds the same tokens in every layer."""

    needs: tuple[CacheNeed, ...]  # in the order in which layers declared them

    @property
    def stacks(self) -> dict[CacheNeed, int]:
        """Layers with the same need share one tensor. This gives their number."""
        return Counter(self.needs)

    @property
    def bytes_per_token(self) -> int:
        return sum(need.bytes_per_token for need in self.needs)

    def transferred_bytes_per_token(self) -> int:
        """Of all ranks together, in the KV that servers hand each other."""
        (need, layers), *others = (s for s in self.stacks.items() if not s[0].for_drafts)
        if others:
            raise ValueError(
                "kv_transfer_config needs a model whose layers all have one shape of KV"
            )
        return layers * need.bytes_per_token // need.kv_heads * need.model_kv_heads
