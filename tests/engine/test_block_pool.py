from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_rocm.core.cache.pool import PagePool
from vllm_rocm.plan import SCRATCH_PAGE


def test_blank_pages_go_first_then_unlikely_blocks_then_tails_then_prefixes():
    pool = PagePool(4)
    prefix, tail, unlikely, blank = pool.allocate(4, 1)
    for block, key in ((prefix, b"prefix"), (tail, b"tail"), (unlikely, b"unlikely")):
        pool.publish(block, key)
    pool.release([prefix, tail], 1)
    pool.release([unlikely], 1, unlikely=True)
    pool.release([blank], 1)
    assert pool.allocate(3, 1) == [blank, unlikely, tail]
    assert (pool.lookup(b"prefix"), pool.lookup(b"tail")) == (prefix, None)


def test_a_double_release_is_caught():
    pool = PagePool(1)
    pool.release(blocks := pool.allocate(1, 1), 1)
    with pytest.raises(AssertionError, match="twice"):
        pool.release(blocks, 1)


ACTIONS = st.sampled_from(["new", "hit", "free", "slide", "forget"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 7)), min_size=30))
def test_counts_add_up_and_a_hit_finds_what_was_stored_in_every_page(actions):
    pool, held, content, sizes = PagePool(9), Counter(), {}, {}

    def pages_of(block):
        return [page for (page,) in pool.tables_of([block], sizes[block])]

    for action, number in actions:
        name, size = bytes([number]), 1 + number % 3
        if action == "new" and pool.num_free >= size:
            in_use = {SCRATCH_PAGE}.union(*map(pages_of, +held))
            (block,) = pool.allocate(1, size)
            held[block], sizes[block] = 1, size
            assert len(set(pages_of(block)) - in_use) == size
            content |= dict.fromkeys(pages_of(block), name)
            pool.publish(block, name)
        elif action == "hit" and (block := pool.lookup(name)):
            assert [content[page] for page in pages_of(block)] == [name] * size
            pool.share([block], size)
            held[block] += 1
        elif action in ("free", "slide") and +held:
            block = sorted(+held)[number % len(+held)]
            pool.release([block], sizes[block], unlikely=action == "slide")
            held[block] -= 1
        elif action == "forget" and (block := pool.lookup(name)):
            pool.forget([block])
            assert pool.lookup(name) is None
        assert pool.num_free == 9 - sum(sizes[block] for block in +held)
