"""AMD cards."""

from dataclasses import replace
from typing import Any

from vllm_rocm.device_spec import DeviceSpec

_KIB, _GIB = 2**10, 2**30


def _card(arch: str, name: str, gib: int, units: int, **traits: Any) -> DeviceSpec:
    wave_width = 64 if arch.startswith("gfx9") else 32
    traits = {"lds_bytes": 64 * _KIB, "runs_native": True, "runs_triton": True, **traits}
    return DeviceSpec("rocm", name, arch, gib * _GIB, units, wave_width, **traits)


# One well-known card of each target. A real card's name and sizes replace these.
CARDS = {
    card.arch: card
    for card in (
        _card("gfx90a", "MI210", 64, 104, matrix_instructions="mfma"),
        _card("gfx942", "MI300X", 192, 304, matrix_instructions="mfma", fp8_format="e4m3fnuz"),
        _card(
            "gfx950",
            "MI355X",
            288,
            256,
            matrix_instructions="mfma",
            fp8_format="e4m3fn",
            lds_bytes=160 * _KIB,
        ),
        _card("gfx1030", "RX 6900 XT", 16, 80, has_bfloat16=False, runs_triton=False),
        _card("gfx1100", "RX 7900 XTX", 24, 96, matrix_instructions="wmma"),
        _card("gfx1151", "Radeon 8060S", 96, 40, matrix_instructions="wmma"),
        _card(
            "gfx1201",
            "Radeon AI PRO R9700",
            32,
            64,
            matrix_instructions="wmma",
            fp8_format="e4m3fn",
        ),
    )
}
_SAME_FAMILY = {
    "gfx1031": "gfx1030",
    "gfx1032": "gfx1030",
    "gfx1101": "gfx1100",
    "gfx1102": "gfx1100",
    "gfx1150": "gfx1151",
    "gfx1200": "gfx1201",
}
KNOWN_ARCHS = sorted({*CARDS, *_SAME_FAMILY})


def for_arch(arch_name: str) -> DeviceSpec:
    """What is known of a target. An unknown one gets the references only."""
    arch = arch_name.split(":")[0]  # gfx942:sramecc+:xnack-
    if known := CARDS.get(_SAME_FAMILY.get(arch, arch)):
        return replace(known, arch=arch)
    return _card(arch, arch, 0, 1, runs_native=False, runs_triton=False)


def describe(properties: Any) -> DeviceSpec:
    return replace(
        for_arch(properties.gcnArchName),
        name=properties.name,
        memory_bytes=properties.total_memory,
        compute_units=properties.multi_processor_count,
        wave_width=properties.warp_size,
    )
