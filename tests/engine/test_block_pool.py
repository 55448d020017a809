from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_rocm.core.cache.pool import BlockPool
from vllm_rocm.plan import SCRATCH_BLOCK


def test_blank_blocks_go_first_then_tails_then_prefixes():
    pool = BlockPool(3)
    prefix, tail, blank = pool.allocate(3)
    pool.publish(prefix, b"prefix")
    pool.publish(tail, b"tail")
    pool.release([prefix, tail])
    pool.release([blank])
    assert pool.allocate(2) == [blank, tail]
    assert (pool.lookup(b"prefix"), pool.lookup(b"tail")) == (prefix, None)


def test_a_double_release_is_caught():
    pool = BlockPool(1)
    pool.release(blocks := pool.allocate(1))
    with pytest.raises(AssertionError, match="twice"):
        pool.release(blocks)


@given(
    st.lists(
        st.tuples(st.sampled_from(["new", "hit", "free", "forget"]), st.integers(0, 7)), min_size=30
    )
)
def test_counts_add_up_and_a_hit_finds_what_was_stored(actions):
    pool, held, content = BlockPool(5), Counter(), {}
    for action, number in actions:
        name = bytes([number])
        if action == "new" and pool.num_free:
            (block,) = pool.allocate(1)
            assert block != SCRATCH_BLOCK
            assert not held[block]
            held[block], content[block] = 1, name
            pool.publish(block, name)
        elif action == "hit" and (block := pool.lookup(name)):
            assert content[block] == name
            pool.share([block])
            held[block] += 1
        elif action == "free" and +held:
            block = sorted(+held)[number % len(+held)]
            pool.release([block])
            held[block] -= 1
        elif action == "forget" and (block := pool.lookup(name)):
            pool.forget([block])
            assert pool.lookup(name) is None
        assert pool.num_free == 5 - len(+held)
