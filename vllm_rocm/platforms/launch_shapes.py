"""The launch shapes that a site's Triton kernel can have, under the names that verdicts use."""

from collections.abc import Sequence

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels import gemm_tiles, tiles
from vllm_rocm.kernels.gemm_tiles import Gemm, GemmTiles
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.kernels.tiles import Tiles
from vllm_rocm.platforms.site import TRITON, Site

Shapes = dict[str, Tiles | GemmTiles]


def launch_shapes(site: Site, device: DeviceSpec, use: KernelUse, *, search: bool) -> Shapes:
    """Those of a first start, or of a long search too. Empty if the kernel has only one."""
    found: Sequence[Tiles | GemmTiles]
    if site.operation in ("prefill_attention", "decode_attention", "shared_prefix"):
        others = tiles.searched_tiles(site.operation, device, use.shape) if search else []
        found = [tiles.default_tiles(site.operation, device, use.shape), *others]
    elif gemm := _gemm(site, use):
        # Each takes seconds to compile, and `linear` has a good rival already.
        all_proposals = device.is_gpu and (search or site.operation != "linear")
        found = gemm_tiles.proposals(device, gemm)[: None if all_proposals else 1]
        found = [*found, *(gemm_tiles.variations(device, gemm) if search else [])]
    else:
        return {}
    return {TRITON if shape == found[0] else f"{TRITON}/{shape}": shape for shape in found}


def _gemm(site: Site, use: KernelUse) -> Gemm | None:
    fp8 = site.operation.startswith("fp8")
    if experts := use.experts.get(site.operation):
        # Routing is uneven, and an expert that overflows its tile has its weights read again.
        tokens = -(-2 * site.typical_rows * experts.top_k // experts.count)
        weight = (2 * experts.inner, use.shape.hidden_size)
        return Gemm.of(use.shape, tokens, weight, fp8=fp8, may_split=False)
    if site.weight and site.operation != "folded_linear":
        return Gemm.of(use.shape, site.typical_rows, site.weight, fp8=fp8, may_split=True)
    return None
