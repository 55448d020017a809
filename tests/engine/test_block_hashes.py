import random
from dataclasses import replace

import numpy as np
import pytest

from vllm_rocm.core.sequence import HASH_RUN_TOKENS, Request, SequenceGroup
from vllm_rocm.plan import Image

LENGTH = 3 * HASH_RUN_TOKENS + 256
STARTS = (0, 3, HASH_RUN_TOKENS - 1, HASH_RUN_TOKENS, 2 * HASH_RUN_TOKENS + 70, LENGTH - 1)
IMAGES = tuple(Image(at, at + 1, b"%8d" % at, np.array([at])) for at in STARTS)
REQUEST = Request("", random.Random(0).choices(range(2**17), k=LENGTH), LENGTH + 1, images=IMAGES)

block_sizes = pytest.mark.parametrize("size", [1, 16, 256])


def hashes(request, size, counts=()):
    seq = SequenceGroup(request, 0).seqs[0]
    for count in (*counts, LENGTH // size):
        seq.hash_blocks(count, size)
    return seq.block_hashes


@block_sizes
def test_hashes_are_equal_whatever_the_runs_in_which_they_were_made(size):
    rng, counts = random.Random(size), range(LENGTH // size)
    expected = hashes(REQUEST, size, counts)
    assert len(set(expected)) == len(counts)
    for stops in range(6):
        found = hashes(REQUEST, size, rng.sample(counts, stops))
        assert found == expected
        found.clear()  # which must not reach what is remembered


@block_sizes
def test_a_token_an_image_or_a_salt_changes_every_hash_from_its_block_on(size):
    before, changed = hashes(REQUEST, size), [(0, replace(REQUEST, cache_salt=b"other"))]
    for image in IMAGES:
        images = tuple(replace(i, digest=b"x" * 8) if i is image else i for i in IMAGES)
        (prompt := REQUEST.prompt[:])[at := image.start] += 1
        changed += [(at, replace(REQUEST, images=images)), (at, replace(REQUEST, prompt=prompt))]
    for at, request in changed:
        after, first = hashes(request, size), at // size
        assert after[:first] == before[:first]
        assert set(after[first:]).isdisjoint(before)
