"""AMD cards."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_rocm.device_spec import DeviceSpec

_KIB, _GIB = 2**10, 2**30
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_UNITS_PER_CHIPLET = {"gfx942": (38, 20), "gfx950": (32,)}  # an MI308X has 20


def chiplets(arch: str, units: int) -> int:
    """The runtime does not tell. An MI300A or a partition of a card has fewer than eight."""
    whole = [units // each for each in _UNITS_PER_CHIPLET.get(arch, ()) if units % each == 0]
    return whole[0] if whole else 1


def _card(arch: str, name: str, gib: int, units: int, **traits: Any) -> DeviceSpec:
    wave_width = 64 if arch.startswith("gfx9") else 32
    traits = {"lds_bytes": 64 * _KIB, "runs_native": True, "runs_triton": True, **traits}
    traits["scaled_mm"] = ("channel",) if "fp8_format" in traits else ()
    # AOTriton and hipBLASLt are only built for cards with matrix instructions.
    traits["runs_fused_attention"] = traits["times_both_blas"] = "matrix_instructions" in traits
    traits["doubles_operands"] = arch.startswith("gfx11")
    sizes = (gib * _GIB, units, chiplets(arch, units), wave_width)
    return DeviceSpec("rocm", name, arch, *sizes, **traits)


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
        _card(
            "gfx1151", "Radeon 8060S", 96, 40, matrix_instructions="wmma", shares_host_memory=True
        ),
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
_FAMILIES = {
    "gfx1030": "gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036",
    "gfx1100": "gfx1101 gfx1102 gfx1103",
    "gfx1151": "gfx1150 gfx1152 gfx1153",
    "gfx1201": "gfx1200",
}
_SAME_FAMILY = {arch: head for head, others in _FAMILIES.items() for arch in others.split()}
KNOWN_ARCHS = sorted({*CARDS, *_SAME_FAMILY, "gfx908"})

# For the ranks of a group. The runtime reads it as it starts, before the card is known. Without it
# RCCL refuses an MI300X or MI355X with older firmware, and is slow on an MI250X.
RANK_DEFAULTS = {"HSA_NO_SCRATCH_RECLAIM": "1"}


def rccl_defaults(device: DeviceSpec) -> dict[str, str]:
    """From ROCm 7.2 on, RCCL picks a protocol for small messages that deadlocks on RDNA 4."""
    return {"NCCL_PROTO": "Simple"} if device.arch.startswith("gfx120") else {}


def for_arch(arch_name: str) -> DeviceSpec:
    """An unknown target gets no native kernels, and Triton if that passes its check."""
    arch = arch_name.split(":")[0]  # gfx942:sramecc+:xnack-
    if known := CARDS.get(_SAME_FAMILY.get(arch, arch)):
        return replace(known, arch=arch)
    if arch == "gfx908":  # its MFMA lacks the bfloat16 instruction that tile.h uses
        return _card(arch, "MI100", 32, 120, runs_native=False)
    recent = not arch.startswith(("gfx8", "gfx90", "gfx10"))
    return _card(arch, arch, 0, 1, runs_native=False, runs_triton=recent, has_bfloat16=recent)


def describe(properties: Any) -> DeviceSpec:
    known, units = for_arch(properties.gcnArchName), properties.multi_processor_count
    return replace(
        known,
        name=properties.name,
        memory_bytes=properties.total_memory,
        compute_units=units * 2 if properties.warp_size == 32 else units,  # RDNA counts pairs
        chiplets=chiplets(known.arch, units),
        wave_width=properties.warp_size,
        shares_host_memory=bool(properties.is_integrated) and not _has_own_memory(properties),
    )


def _has_own_memory(apu: Any) -> bool:
    """The firmware sets memory aside for a Ryzen's GPU, which the host never sees. The driver
    allocates from that unless it may borrow more from the host. An MI300A always borrows.
    """
    folder = (
        _PCI_DEVICES / f"{apu.pci_domain_id:04x}:{apu.pci_bus_id:02x}:{apu.pci_device_id:02x}.0"
    )
    try:
        own, lent = (int((folder / f"mem_info_{p}_total").read_text()) for p in ("vram", "gtt"))
    except OSError:
        return False
    return own >= lent and not apu.gcnArchName.startswith("gfx94")
