import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_rocm.cache_layout import CacheGroup, CacheNeed, LayerCache, PoolShape, lay_out
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.arguments import head_rows
from vllm_rocm.worker.kv_cache import KVCache


def layers(count, kv_heads, size, window=0):
    return [LayerCache(CacheNeed(kv_heads, size, "bfloat16", 16), window)] * count


@pytest.mark.parametrize(
    ("model", "pages", "lanes"),
    [
        (layers(32, 8, 128), [1], 32),
        (layers(32, 8, 128) + layers(30, 3, 64), [1], 62),
        (layers(12, 8, 64) + layers(12, 8, 64, 128), [1, 1], 12),
        (layers(10, 16, 128) + layers(52, 16, 128, 1024), [2, 11], 5),
        (layers(8, 1, 512) + layers(40, 8, 256, 1024), [1, 20], 2),
    ],
    ids=["Llama 8B", "with a draft model", "gpt-oss 20B", "Gemma 3 27B", "Gemma 4 12B"],
)
def test_published_shapes_take_few_tables_and_waste_little(model, pages, lanes):
    layout = lay_out(model)
    assert ([group.pages for group in layout.groups], len(layout.lanes)) == (pages, lanes)
    used = sum(layer.need.block_bytes for layer in model)
    assert used / (layout.num_tables * layout.page_bytes) > 0.95


LAYER = st.tuples(st.integers(1, 3), st.sampled_from([8, 16, 24, 32]), st.sampled_from([0, 5, 9]))


@given(st.lists(LAYER, min_size=1, max_size=9))
def test_no_two_layers_share_a_byte_and_kernels_can_find_every_head(sizes):
    layout = lay_out([each for layer in sizes for each in layers(1, *layer)])
    cache = KVCache(layout, layout.num_tables, Group(), torch.device("cpu"))
    windows = [group.window for group in layout.groups for _ in range(group.pages)]
    for number, (kv, table, window) in enumerate(cache.layers):
        assert windows[table] == window
        kv[0, 1 + table], kv[1, 1 + table] = number, -number
    for number, (kv, table, _) in enumerate(cache.layers):
        rows, to_values, to_next = head_rows(kv)
        keys = torch.arange(kv.shape[2] * 16) + (1 + table) * to_next
        assert rows[keys].unique().tolist() == [number]
        assert rows[keys + to_values].unique().tolist() == [-number]


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 9), st.integers(1, 40))
def test_a_window_never_holds_more_blocks_than_it_promises(block_size, window, chunk, length):
    group = CacheGroup(block_size, window)
    held = [
        -(-min(start + chunk, length) // block_size) - group.first_block(start)
        for start in range(length)
    ]
    assert max(held) <= group.most_blocks(length, chunk) <= max(held) + 1


def test_the_longest_context_follows_from_what_layers_hold():
    full, window = CacheGroup(16), CacheGroup(16, 32, pages=5)
    pools = itertools.starmap(PoolShape, [(9, (full,)), (12, (full, window)), (99, (full, window))])
    assert [pool.longest for pool in pools] == [9 * 16, 2 * 16, (99 - 15) * 16]
    assert PoolShape(15, (window,)).longest > 2**30
