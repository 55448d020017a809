"""AMD cards by the names that they are sold under, to plan for one that is not here."""

import difflib
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.platforms import rocm

_GIB = 2**30


class Product(NamedTuple):
    name: str
    arch: str
    units: int
    sizes: tuple[int, ...]  # in GiB, the smallest first
    is_integrated: bool = False  # its sizes are those of usual hosts
    gpus: int = 1  # the other figures are of one


# Of those that match a size or a target equally well, the first stands for it.
PRODUCTS = (
    Product("RX 9070 XT", "gfx1201", 64, (16,)),
    Product("RX 9070", "gfx1201", 56, (16,)),
    Product("RX 9070 GRE", "gfx1201", 48, (12,)),  # ROCm's table has 16, but it is sold with 12
    Product("Radeon AI PRO R9700", "gfx1201", 64, (32,)),
    Product("Radeon AI PRO R9600D", "gfx1201", 48, (32,)),
    Product("RX 9060 XT", "gfx1200", 32, (8, 16)),
    Product("RX 9060", "gfx1200", 28, (8,)),
    Product("RX 7900 XTX", "gfx1100", 96, (24,)),
    Product("RX 7900 XT", "gfx1100", 84, (20,)),
    Product("RX 7900 GRE", "gfx1100", 80, (16,)),
    Product("Radeon PRO W7900", "gfx1100", 96, (48,)),
    Product("Radeon PRO W7800", "gfx1100", 70, (32, 48)),
    Product("RX 7800 XT", "gfx1101", 60, (16,)),
    Product("RX 7700 XT", "gfx1101", 54, (12,)),
    Product("RX 7700", "gfx1101", 40, (16,)),
    Product("Radeon PRO W7700", "gfx1101", 48, (16,)),
    Product("Radeon PRO V710", "gfx1101", 54, (28,)),
    Product("RX 7600", "gfx1102", 32, (8,)),
    Product("RX 7600 XT", "gfx1102", 32, (16,)),
    Product("RX 6900 XT", "gfx1030", 80, (16,)),
    Product("RX 6950 XT", "gfx1030", 80, (16,)),
    Product("RX 6800 XT", "gfx1030", 72, (16,)),
    Product("RX 6800", "gfx1030", 60, (16,)),
    Product("Radeon PRO W6800", "gfx1030", 60, (32,)),
    Product("Radeon PRO V620", "gfx1030", 72, (32,)),
    Product("RX 6700 XT", "gfx1031", 40, (12,)),
    Product("RX 6750 XT", "gfx1031", 40, (12,)),
    Product("RX 6700", "gfx1031", 36, (10,)),
    Product("RX 6600 XT", "gfx1032", 32, (8,)),
    Product("RX 6650 XT", "gfx1032", 32, (8,)),
    Product("RX 6600", "gfx1032", 28, (8,)),
    Product("MI355X", "gfx950", 256, (288,)),
    Product("MI350X", "gfx950", 256, (288,)),
    Product("MI300X", "gfx942", 304, (192,)),
    Product("MI325X", "gfx942", 304, (256,)),
    Product("MI300A", "gfx942", 228, (128,), is_integrated=True),
    Product("MI210", "gfx90a", 104, (64,)),
    Product("MI250X", "gfx90a", 110, (64,), gpus=2),
    Product("MI250", "gfx90a", 104, (64,), gpus=2),
    Product("MI100", "gfx908", 120, (32,)),
    Product("Radeon 8060S", "gfx1151", 40, (32, 64, 96, 128), is_integrated=True),
    Product("Radeon 8050S", "gfx1151", 32, (32, 64, 128), is_integrated=True),
    Product("Radeon 890M", "gfx1150", 16, (16, 32, 64), is_integrated=True),
    Product("Radeon 860M", "gfx1152", 8, (16, 32, 64), is_integrated=True),
    Product("Radeon 780M", "gfx1103", 12, (16, 32, 64), is_integrated=True),
)
_SIZE = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d+)?) ?g(?:i?b)?(?![a-z\d])")
_TARGET_FEATURES = re.compile(r":(sramecc|xnack)[+-]")
_BRANDS = re.compile(r"^(amd|radeon|instinct|ryzen|ai|pro|rx|tm)+|(graphics|oam)$")


def _key(name: str) -> str:
    return _BRANDS.sub("", re.sub(r"[^a-z\d]", "", name.lower()))


_BY_KEY = {_key(product.name): product for product in PRODUCTS}
_BY_KEY |= dict.fromkeys(("strixhalo", "max395"), _BY_KEY["8060s"])


@dataclass(frozen=True)
class Card:
    device: DeviceSpec
    notes: tuple[str, ...]  # what was assumed, and how to say otherwise


def is_known(name: str) -> bool:
    return _key(name) in _BY_KEY or _key(name) in rocm.KNOWN_ARCHS


def find(words: str) -> Card:
    """From a card's name or a target, a memory size, or one of each."""
    text = _TARGET_FEATURES.sub("", words.lower())
    key, sizes = _key(_SIZE.sub("", text)), [float(size) for size in _SIZE.findall(text)]
    if len(sizes) > 1 or 0 in sizes:
        raise ValueError(f"A card has one memory size, above 0, but got {words!r}")
    gib = sizes[0] if sizes else None
    if key in _BY_KEY:
        return _by_name(_BY_KEY[key], gib)
    if key in rocm.KNOWN_ARCHS:
        return _by_target(key, gib)
    if gib and not key:
        product = _nearest([each for each in PRODUCTS if not each.is_integrated], gib)
        note = f"The size stands for the {product.name}. Add a card or a target for another."
        return Card(_device(product, gib), (note,))
    raise ValueError(
        f"No card is known as {words!r}.{_suggestion(key)} Give a name (7900xtx, mi325x), "
        "a target (gfx1201), a memory size (16GB), or a size with either."
    )


def _by_name(product: Product, gib: float | None) -> Card:
    name, notes, sold = product.name, [], " or ".join(map(str, product.sizes))
    if product.gpus > 1:
        notes.append(f"An {name} is {product.gpus} GPUs of {sold} GB, and this is one of them.")
        if gib == product.gpus * product.sizes[0]:  # the size on its data sheet
            gib = None
    if gib is None and len(product.sizes) > 1:
        example = f"--card {_key(name)}:{product.sizes[-1]}GB"
        notes.append(f"The {name} comes with {sold} GB. This is the smallest. For more: {example}")
    elif gib and gib not in product.sizes and not product.is_integrated:
        notes.append(f"The {name} comes with {sold} GB, but this plan is for {gib:g}.")
    return Card(_device(product, gib or product.sizes[0]), tuple(notes))


def _by_target(arch: str, gib: float | None) -> Card:
    known, products = rocm.for_arch(arch), [each for each in PRODUCTS if each.arch == arch]
    if products and (gib or arch not in rocm.CARDS):
        product = _nearest(products, gib) if gib else products[0]
        device = _device(product, gib or product.sizes[0])
    else:
        device = replace(known, memory_bytes=int(gib * _GIB)) if gib else known
    size = f"{device.memory_bytes / _GIB:g} GB"
    notes = [f"{arch} stands for the {device.name} with {size}."]
    if not products:
        notes = [
            f"No card of {arch} is known, so it is planned like the {device.name} with {size}."
        ]
    if others := [_key(each.name) for each in products if each.name != device.name]:
        notes.append(f"For another, give --card a size (16GB) or a name: {', '.join(others)}.")
    else:
        notes.append(f"For another, add its size: --card {arch}:8GB.")
    return Card(device, tuple(notes))


def _nearest(products: list[Product], gib: float) -> Product:
    return min(products, key=lambda each: min(abs(size - gib) for size in each.sizes))


def _device(product: Product, gib: float) -> DeviceSpec:
    return replace(
        rocm.for_arch(product.arch),
        name=product.name,
        memory_bytes=int(gib * _GIB),
        compute_units=product.units,
        chiplets=rocm.chiplets(product.arch, product.units),
        shares_host_memory=product.is_integrated,
    )


def _suggestion(key: str) -> str:
    keys = [*_BY_KEY, *rocm.KNOWN_ARCHS]
    longer = [each for each in keys if key and each.startswith(key)]
    close = longer[:3] or difflib.get_close_matches(key, keys, n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""
