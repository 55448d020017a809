"""The launch shapes of the Triton GEMMs, as pure functions of the device and the sizes.

They only propose. The first start times a few of them, and `vllm-rocm tune` all.
"""

import itertools
from dataclasses import dataclass, replace

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.encodings.fp8 import BLOCK
from vllm_rocm.kernels.tiles import padded, shape_name, triton_options

_MAX_SPLITS = 8
_SHALLOWEST_SPLIT = 256


@dataclass(frozen=True)
class GemmTiles:
    tokens: int
    outputs: int
    depth: int  # of one turn of the loop over k
    warps: int
    stages: int
    splits: int = 1  # of k, among programs
    matrix_size: int = 0  # of an MFMA instruction's result; 0: Triton chooses
    packs: int = 0  # MFMA operands that one read of the LDS brings; 0: likewise
    waves: int = 0  # on a SIMD, for which registers are dealt; 0: likewise
    streams: bool = False  # weights are loaded as not worth keeping in the caches
    chiplets: int = 1  # the card's, and so no part of the name

    def __str__(self) -> str:
        sizes = self.tokens, self.outputs, self.depth, self.warps, self.stages, self.splits
        return shape_name(sizes, m=self.matrix_size, k=self.packs, w=self.waves, s=self.streams)

    @property
    def launch_options(self) -> dict[str, int]:
        return triton_options(self.warps, self.stages, self.matrix_size, self.waves, self.packs)


@dataclass(frozen=True)
class GemmSize:
    """What a launch shape has to suit."""

    tokens: int  # that share a weight
    weight: tuple[int, int]
    x_bytes: int  # of one number
    weight_bytes: float
    may_split: bool
    weights: int = 1  # of that size, in one launch: the experts that are visited
    is_packed: bool = False

    @property
    def widens(self) -> bool:
        return self.weight_bytes < self.x_bytes


def most_ungrouped_tokens(experts: int, top_k: int) -> int:
    """So few tokens seldom share an expert, and grouping them would only cost a launch."""
    return max(1, experts // (4 * top_k))


def proposals(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    """The likeliest to be fastest first."""
    if gemm.is_packed and device.matrix_instructions == "mma":
        return _packed_proposals(device, gemm)
    first, second = _plain_proposals(device, gemm)
    if device.matrix_instructions == "mfma":
        first = _filling(device, gemm, first)
        if gemm.is_packed and first.tokens == 16:  # or lanes would have to trade halves of a load
            first = replace(first, packs=_most_packs(device))
        return [
            _widening_once(device, gemm, first),
            _with_mfma_options(device, gemm, first),
            second,
        ]
    if device.matrix_instructions == "wmma":
        return [_widening_once(device, gemm, first), second]
    return [first, second]


def _plain_proposals(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    roomy = device.lds_bytes > 2**17 and device.matrix_instructions == "mma"
    # Widening costs the same for any number of tokens. Larger tiles spill registers on a Radeon.
    tallest = 256 if roomy and gemm.widens else 64 if device.matrix_instructions == "wmma" else 128
    tokens = min(tallest, padded(gemm.tokens))
    if tokens < 128:
        sizes = [(tokens, 64), (tokens, 128)]
    elif gemm.widens:
        sizes = [(tokens, 128), (128, 64)]
    elif gemm.x_bytes == 1:  # scaled sums take the registers of two tiles
        sizes = [(64, 128), (64, 64) if gemm.tokens <= 256 else (128, 128)]
    else:
        sizes = [(128, 256), (128, 128)] if roomy and gemm.x_bytes == 2 else [(128, 128), (64, 128)]
    return [_completed(device, gemm, *size) for size in sizes]


def _packed_proposals(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    """While one program widens, the matrix cores need another. So each takes few stages."""
    tokens = min(128, padded(gemm.tokens))
    stages = 4 if tokens <= 32 and gemm.may_split else 3
    # Tokens, outputs, and the programs that splits should bring to each unit.
    shapes = [(tokens, 64, 4), (tokens, 128, 2)]
    if tokens == 128:
        shapes = [(128, 128, 2), (128, 64, 2), *[(64, 64, 3)] * (gemm.tokens <= 128)]
    return [GemmTiles(*each[:2], BLOCK, 4, stages, _splits(device, gemm, *each)) for each in shapes]


def variations(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    """For a long search. One that overflows the LDS just loses."""
    first = _plain_proposals(device, gemm)[0]
    heights = {max(16, first.tokens // 2), first.tokens}
    found = [_completed(device, gemm, *s) for s in itertools.product(heights, (32, 64, 128, 256))]
    return [*found, *(replace(tiles, stages=max(1, tiles.stages - 1)) for tiles in found)]


def _completed(device: DeviceSpec, gemm: GemmSize, tokens: int, outputs: int) -> GemmTiles:
    column_bytes = tokens * gemm.x_bytes + int(outputs * gemm.weight_bytes)
    nvidia, radeon = device.matrix_instructions == "mma", device.matrix_instructions == "wmma"
    # Widened weights take registers, of which a Radeon has few.
    depth = BLOCK // 2 if gemm.widens and radeon else BLOCK
    while depth > 32 and depth * column_bytes > min(48 * 1024, device.lds_bytes // 3 or 2**15):
        depth //= 2
    stages, programs_per_unit = 2, 2
    if nvidia:
        # A small tile needs a long queue to keep memory busy. Widening needs many programs instead.
        small = depth * column_bytes <= 2**14 and not gemm.widens
        stages = min(6 if small else 4, device.lds_bytes * 7 // 8 // (depth * column_bytes))
        programs_per_unit = 3 if gemm.widens and tokens <= 64 else 1
    warps = 8 if tokens * outputs >= (64 if radeon else 128) * 128 else 4
    if gemm.is_packed and not nvidia:
        stages = 1  # see `_widening_once`
    splits = _splits(device, gemm, tokens, outputs, programs_per_unit)
    return GemmTiles(tokens, outputs, depth, warps, stages, splits, chiplets=device.chiplets)


def _splits(device: DeviceSpec, gemm: GemmSize, tokens: int, outputs: int, per_unit: int) -> int:
    n, k = gemm.weight
    programs = -(-gemm.tokens // tokens) * -(-n // outputs)
    splits = min(per_unit * device.compute_units // programs, k // 1024, _MAX_SPLITS)
    return max(1, splits) if gemm.may_split else 1


def _filling(device: DeviceSpec, gemm: GemmSize, tiles: GemmTiles) -> GemmTiles:
    """With a program for each unit. Narrower tiles come first, as splits add to the traffic."""
    (n, k), rows = gemm.weight, gemm.weights * -(-gemm.tokens // tiles.tokens)
    # A narrow tile of a packed weight leaves each lane few numbers for each scale.
    narrowest = (32 if gemm.may_split else 16) * (2 if gemm.is_packed else 1)
    if tiles.tokens == 32:  # with the large MFMA, warps would repeat each other's work
        tiles = replace(tiles, matrix_size=16)
    while (programs := rows * -(-n // tiles.outputs)) * tiles.splits < device.compute_units:
        if tiles.outputs == narrowest:
            splits = min(-(-2 * device.compute_units // programs), k // _SHALLOWEST_SPLIT)
            return replace(tiles, splits=max(1, splits)) if gemm.may_split else tiles
        outputs = tiles.outputs // 2
        warps = min(4, tiles.tokens * outputs // 16**2)
        tiles = replace(tiles, outputs=outputs, warps=warps, matrix_size=16)
    return tiles


def _widening_once(device: DeviceSpec, gemm: GemmSize, tiles: GemmTiles) -> GemmTiles:
    """In a loop of several stages, each lane that multiplies a weight would widen it again."""
    if not gemm.widens:
        return tiles
    has_room = gemm.x_bytes == 2 and tiles.tokens < (64 if device.doubles_operands else 128)
    return replace(tiles, depth=BLOCK if has_room else tiles.depth, stages=1)


def _with_mfma_options(device: DeviceSpec, gemm: GemmSize, tiles: GemmTiles) -> GemmTiles:
    """Only a card can tell whether they pay."""
    packs, is_read_once = _most_packs(device), gemm.tokens <= tiles.tokens
    waves = 0 if is_read_once else 2  # it is a limit too, and streaming needs many waves
    return replace(tiles, matrix_size=16, packs=packs, waves=waves, streams=is_read_once)


def _most_packs(device: DeviceSpec) -> int:
    """Triton packs no operands for the larger LDS."""
    return 2 if device.lds_bytes <= 2**16 else 0
