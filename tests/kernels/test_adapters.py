import pytest
import torch

from tests.support.kernels import assert_passes_its_probe, bound
from vllm_rocm.kernels.adapters import AdapterStacks, held_rank
from vllm_rocm.ops.add_adapters import AddAdapters


@pytest.mark.parametrize(
    ("inputs", "sizes", "places", "rank"),
    [(72, (100, 30, 7), 1, 16), (200, (48, 144), 5, 16), (40, (50,), 3, 32), (40, (20, 9), 2, 192)],
)
def test_the_kernels_match_the_reference(inputs, sizes, places, rank):
    assert_passes_its_probe(AddAdapters("float32", inputs, sizes, places, rank))


@pytest.mark.parametrize("uses_kernel", [False, True])
def test_a_token_gets_its_own_adapter_and_no_other_tokens_overflow(uses_kernel):
    kernel, inputs = bound(operation := AddAdapters("float32", 48, (32, 16), 3, 16))
    down, up, x = inputs.random(2, 3, 16, 48), inputs.random(48, 3, 16), inputs.random(4, 48)
    places = torch.tensor([2, -1, 0, 1], dtype=torch.int32, device=x.device)
    x[3], out = torch.inf, torch.ones_like(x)
    add = kernel if uses_kernel else operation.reference
    add(out, x, places, AdapterStacks.of(down, up, operation.sizes))
    assert (out[1] == 1).all()
    for token, place in ((0, 2), (2, 0)):
        change = torch.cat([up[:32, place] @ down[0, place], up[32:, place] @ down[1, place]])
        torch.testing.assert_close(out[token], 1 + change @ x[token], atol=1e-4, rtol=1e-4)


def test_ranks_are_held_in_sizes_that_the_kernels_take():
    assert [*map(held_rank, (1, 16, 17, 48, 64, 65, 320))] == [16, 16, 32, 64, 64, 128, 320]
