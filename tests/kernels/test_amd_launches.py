"""The launch shapes of the Triton kernels on AMD cards, and the branches that only those take."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from tests.support.kernels import (
    DEVICE,
    assert_close,
    exact_attention,
    fp8_config,
    nan_cache,
    randn,
    random_weight,
)
from vllm_rocm import envs
from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.encodings.base import widened
from vllm_rocm.kernels.encodings.fp8 import Fp8, empty_activations
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.kernels.triton import decode_attention, flash, product
from vllm_rocm.kernels.triton.chiplets import banded
from vllm_rocm.kernels.triton.gemm import linear
from vllm_rocm.kernels.triton.prefill_attention import prefill_attention
from vllm_rocm.kernels.triton.shared_prefix import shared_prefix
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site, site_for
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.delta_chunks import DeltaChunks
from vllm_rocm.ops.dispatch import bind, current_name, shared_launch_shapes
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.ops.shared_prefix import SharedPrefix, sharing_case
from vllm_rocm.platforms import cpu
from vllm_rocm.platforms.rocm import CARDS, for_arch

MI300X, META = CARDS["gfx942"], torch.device("meta")
SETUP = Setup(replace(MI300X, runs_native=False), envs.read({}))
WEIGHTS = [(6144, 4096), (4096, 14336), (1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
ENCODINGS = {
    "plain": Plain("bfloat16"),
    "fp8": Fp8("bfloat16", fp8_config(format="e4m3fnuz")),
    "widened": Fp8("bfloat16", fp8_config(format="e4m3fnuz", activations=False)),
}
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU compiles only its own branches")


@pytest.fixture
def programs(monkeypatch):
    """Of each GEMM that is launched. None is run."""
    found = []

    def launcher(kernel, grid):
        found.extend([math.prod(grid)] if "weight_stride" in kernel.arg_names else [])
        return lambda *arguments, **options: None

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    return found


def default_kernel(operation, tokens):
    site = site_for(tokens, list(operation.sites(SETUP)))
    return bind(operation, site, "triton", SETUP)


@pytest.mark.parametrize("weight", WEIGHTS, ids=str)
@pytest.mark.parametrize("kind", ENCODINGS)
def test_gemms_fill_an_mi300x_also_with_the_shards_of_a_70b_model(kind, weight, programs):
    encoding, sizes = ENCODINGS[kind], [17, 64] if kind == "plain" else [1, 16, 17, 64, 128, 512]
    for tokens in sizes:
        x = torch.empty(tokens, weight[1], dtype=torch.bfloat16, device=META)
        x = empty_activations(x, weight[1], form) if (form := encoding.input_form) else x
        default_kernel(gemm_for(encoding, weight), tokens)(x, encoding.empty(weight, META), None)
    assert len(programs) == len(sizes)
    assert min(programs) >= MI300X.compute_units


@pytest.mark.parametrize("kind", ENCODINGS)
def test_one_tokens_experts_fill_an_mi300x_with_an_eighth_of_mixtral(kind, programs):
    encoding, hidden, inner = ENCODINGS[kind], 4096, 1792
    x = torch.empty(1, hidden, dtype=torch.bfloat16, device=META)
    routes = x.new_empty(1, 2, dtype=torch.int32), x.new_empty(1, 2, dtype=torch.float32)
    weights = (encoding.empty((8, *s), META) for s in ((2 * inner, hidden), (hidden, inner)))
    experts = Experts("bfloat16", 8, 2, 8, hidden, inner, encoding, encoding)
    default_kernel(experts, 1)(x, routes, *weights, encoding.input_form)
    assert len(programs) == 2
    assert min(programs) >= MI300X.compute_units


@triton.jit
def _note_tiles(out_ptr, rows, columns, CHIPLETS: tl.constexpr):
    row, column = banded(rows, 1, columns, CHIPLETS)
    tl.store(out_ptr + tl.program_id(0), row * columns + column)


@pytest.mark.parametrize(("rows", "columns"), [(1, 5), (3, 7), (4, 16), (8, 12), (11, 9), (16, 8)])
def test_each_tile_has_one_program_and_a_bands_weights_stay_on_their_chiplet(rows, columns):
    noted = torch.empty(rows * columns, dtype=torch.int32, device=DEVICE)
    _note_tiles[(len(noted),)](noted, rows, columns, 8)
    assert sorted(noted.tolist()) == list(range(rows * columns))
    readers = defaultdict(set)
    for program, tile in enumerate(noted.tolist()):
        readers[tile // columns // 8, tile % columns].add(program % 8)
    borders = 0 if columns % 8 == 0 else 7 * -(-rows // 8)  # where two chiplets share a column
    assert sum(map(len, readers.values())) <= len(readers) + borders


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize(
    "tiles",
    [
        GemmTiles(16, 32, 128, 2, 1, splits=3, streams=True, chiplets=8),
        GemmTiles(64, 16, 64, 4, 2, chiplets=6),
    ],
    ids=str,
)
@interpreted
def test_a_renumbered_gemm_is_right_with_either_widening(tiles, lean, monkeypatch):
    monkeypatch.setattr(product, "is_lean", lambda: lean)
    x = randn(150, 328, dtype="float16")
    weight = random_weight((72, 328), x, fp8_config(activations=False, format="e4m3fnuz"))
    exact = x.double() @ widened(weight).double().T
    assert_close(linear(x, weight, None, tiles=tiles), exact, "float16")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cache_dtype", ["float8_e4m3fn", "float8_e4m3fnuz"])
@interpreted
def test_nvidias_branches_of_attention_are_right_and_keep_nan(cache_dtype, monkeypatch):
    for module in (flash, decode_attention):
        monkeypatch.setattr(module, "is_lean", lambda: False)
    monkeypatch.setattr(flash, "unscaled", None)
    monkeypatch.setattr(flash, "flushes_halves", lambda: False)
    cache = nan_cache(3, 1, 16, 32, cache_dtype)
    case = attention_case(cache, 2, [40], dtype=torch.float16, blocks=[0, 1, 2])
    operation = DecodeAttention("float16", 2, CacheNeed(1, 32, cache_dtype, 16))
    decode = bind(operation, Site(""), "triton", Setup(cpu.describe(True), envs.read({})))
    assert_close(case.run(decode), exact_attention(case), "float16")
    cache[:, 0, :, 5] = cache[:, 2, :, 15]
    assert case.run(decode).isnan().all()


@interpreted
def test_small_weights_survive_matrix_cores_that_flush_subnormal_halves(monkeypatch):
    def flushing(a, b, onto, transposed, dot=flash.dot):
        return dot(tl.where(tl.abs(a) < 2.0**-14, 0.0, a).to(a.dtype), b, onto, transposed)

    monkeypatch.setattr(flash, "dot", flushing)
    cache = nan_cache(64, 1, 16, 16, "float16")
    case = attention_case(cache, 1, [1024], blocks=range(64), target_parts=1)
    case.query.fill_(1)
    cache[0], cache[1] = 0, 1
    cache[0, 0, 0, 0], cache[1, 0, 0, 0] = 2.6, 0  # every other key weighs 2^-15 of this one
    operation = DecodeAttention("float16", 1, CacheNeed(1, 16, "float16", 16))
    decode = bind(operation, Site(""), "triton", Setup(cpu.describe(True), envs.read({})))
    assert_close(case.run(decode), exact_attention(case), "float16")


@pytest.mark.parametrize(
    ("arch", "dtype", "cache_dtype", "size"),
    [
        ("gfx942", "float16", "float8_e4m3fnuz", 32),
        ("gfx1100", "float16", "float8_e4m3fn", 80),
        ("gfx1100", "float16", "float8_e4m3fn", 272),
        ("gfx1201", "float32", "float32", 32),
    ],
)
@interpreted
def test_decoding_after_a_shared_prefix_is_right_in_a_cards_shapes(arch, dtype, cache_dtype, size):
    decode = DecodeAttention(dtype, 4, CacheNeed(1, size, cache_dtype, 16), alibi=True)
    case = sharing_case(decode, Inputs(cpu.describe(True), dtype, 200))
    prefix_tiles, tiles = (
        each.launch_shapes(Site(""), CARDS[arch], search=False)[0]
        for each in (SharedPrefix.before(decode), decode)
    )
    case.run_prefixes(partial(shared_prefix, tiles=prefix_tiles))
    out = case.run(partial(decode_attention.decode_attention, tiles=tiles))
    assert_close(out, exact_attention(case), dtype)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
@interpreted
def test_a_prompt_with_the_widest_heads_is_right_in_each_of_a_cards_shapes(arch):
    prefill = PrefillAttention("float16", 4, CacheNeed(1, 512, "float16", 16))
    case = attention_case(nan_cache(4, 1, 16, 512, "float16"), 4, [50], [20])
    for tiles in prefill.launch_shapes(Site(""), CARDS[arch], search=False):
        out = case.run(partial(prefill_attention, tiles=tiles, chiplets=1))
        assert_close(out, exact_attention(case), "float16")


@pytest.mark.parametrize("arch", [*CARDS, "gfx908", "gfx1250"])
def test_no_card_is_offered_a_pipelined_scan_which_triton_3_6_cannot_compile_for_cdna(arch):
    chunks = DeltaChunks("bfloat16", DeltaShape(16, 32, 128, 128, 4))
    shapes = chunks.launch_shapes(Site(""), for_arch(arch), search=True)
    assert {tiles.stages for tiles in shapes} == {1}


@pytest.mark.parametrize(
    ("arch", "operation", "tokens", "name"),
    [
        ("gfx942", gemm_for(ENCODINGS["fp8"], (1280, 8192)), 16, "16x32x128x4x2x8"),
        ("gfx942", gemm_for(ENCODINGS["fp8"], (8192, 1024)), 64, "64x128x64x4x1x1"),
        ("gfx1100", gemm_for(ENCODINGS["widened"], (4096, 4096)), 64, "64x64x64x4x1x3"),
        (
            "gfx1100",
            DecodeAttention("bfloat16", 32, CacheNeed(8, 128, "float8_e4m3fn", 16)),
            1,
            "16x64x4x1",
        ),
    ],
)
def test_a_launch_shape_that_an_older_tune_pinned_is_still_there(arch, operation, tokens, name):
    card = CARDS[arch]
    site = site_for(tokens, list(operation.sites(Setup(card, envs.read({})))))
    current = current_name(operation, site, f"triton/{name}", card)
    assert current in shared_launch_shapes([operation], site, card, search=True)
    assert str(bind(operation, site, current, Setup(card, envs.read({}))).keywords["tiles"]) == name
