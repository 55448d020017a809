"""From the operations that a model's layers declare to sites, and from choices to functions.

Which kernels may serve a site is a pure function of the operations, the device and the flags.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import TORCH, TRITON, RowRange, Site, site_for

Sites = Mapping[Site, Sequence[Operation]]  # each with the uses that it serves
Wrap = Callable[[Operation, Kernel], Kernel]


def sites_of(operations: Iterable[Operation], setup: Setup) -> Sites:
    """Uses that share a site get only the rivals that suit them all."""
    operations = sorted(operations, key=lambda operation: operation.name)
    variants = {(operation.name, operation.variant) for operation in operations}
    shared: dict[Site, dict[Operation, tuple[str, ...]]] = defaultdict(dict)
    for operation in operations:
        differs = sum(name == operation.name for name, _ in variants) > 1
        for site in operation.sites(setup):
            place = replace(site, rivals=(), variant=operation.variant if differs else "")
            shared[place][operation] = site.rivals
    found = {}
    for place, offers in shared.items():
        first = next(iter(offers))
        rivals = [name for name in offers[first] if all(name in each for each in offers.values())]
        if TRITON in rivals:
            rivals += shared_launch_shapes(list(offers), place, setup.device, search=False)
        if rivals or not first.OPTIONAL:
            found[replace(place, rivals=tuple(dict.fromkeys(rivals)))] = list(offers)
    return found


def shared_launch_shapes(
    uses: Sequence[Operation], site: Site, device: DeviceSpec, *, search: bool
) -> list[str]:
    first, *others = (_launch_shapes(each, site, device, search=search) for each in uses)
    return [name for name in first if all(name in shapes for shapes in others)]


def _launch_shapes(
    operation: Operation, site: Site, device: DeviceSpec, *, search: bool
) -> dict[str, object]:
    """Under the names that verdicts use. Empty if the Triton kernel has only one."""
    found = operation.launch_shapes(site, device, search=search)
    return {TRITON if shape == found[0] else f"{TRITON}/{shape}": shape for shape in found}


def current_name(operation: Operation, site: Site, name: str, device: DeviceSpec) -> str:
    """Of a kernel in a tuning file, whose launch shape may since have become the default."""
    shapes = operation.launch_shapes(site, device, search=False) if TRITON in site.rivals else []
    return TRITON if shapes and name == f"{TRITON}/{shapes[0]}" else name


def bind(operation: Operation, site: Site, name: str, setup: Setup) -> Kernel:
    """`name` is a rival's, or is from `shared_launch_shapes`."""
    if name == TORCH:
        return operation.reference
    if not name.startswith(TRITON):
        return operation.kernel(name, setup)
    setup.prepare_triton()
    kernel = operation.kernel(TRITON, setup)
    shapes = _launch_shapes(operation, site, setup.device, search=True)
    return partial(kernel, tiles=shapes[name]) if shapes else kernel


@dataclass(frozen=True)
class Choices:
    """A kernel's name for each site of a model."""

    sites: Sites
    by_site: Mapping[Site, str]

    def of(self, operation: Operation) -> dict[Site, str]:
        return {site: name for site, name in self.by_site.items() if operation in self.sites[site]}

    def summary(self) -> dict[str, str]:
        """By operation, the kernels that serve it at any size, joined by +."""
        names: dict[str, set[str]] = defaultdict(set)
        for site, name in self.by_site.items():
            names[site.operation].add(name.partition("/")[0])
        return {operation: "+".join(sorted(used)) for operation, used in names.items()}

    def on_references(self) -> list[Operation]:
        """Those that their reference serves at some size."""
        sites = (site for site, name in self.by_site.items() if name == TORCH)
        return [operation for site in sites for operation in self.sites[site]]

    def warnings(self) -> list[str]:
        """For a GPU."""
        return sorted({*filter(None, (each.reference_warning for each in self.on_references()))})

    def has_kernel(self, operation: Operation) -> bool:
        """Other than the reference, at every size."""
        names = self.of(operation).values()
        return bool(names) and TORCH not in names

    def rows_served(self, operation: Operation, kernel: str) -> list[RowRange]:
        """By that kernel, with any launch shape."""
        return [s.rows for s, name in self.of(operation).items() if name.startswith(kernel)]

    def allow_graphs(self) -> bool:
        return not any(operation.REFERENCE_WAITS for operation in self.on_references())

    def tokens_in_prompt_graphs(self) -> int:
        """The most that a step with prompts may have, if a graph is to hold all its kernels."""
        most = sys.maxsize
        for operation in {each for uses in self.sites.values() for each in uses}:
            fits = {s: operation.fits_prompt_graphs(name) for s, name in self.of(operation).items()}
            if not all(fits.values()):
                shortest = site_for(1, list(fits))
                most = min(most, shortest.rows[1] if fits[shortest] else 0)
        return most

    def warm_up_tokens(self) -> set[int]:
        uses = ((site, each) for site, operations in self.sites.items() for each in operations)
        return {tokens for site, operation in uses for tokens in operation.warm_up_tokens(site)}


class Kernels:
    """Gives layers their functions. An operation for which nothing is chosen gets its reference."""

    def __init__(
        self, setup: Setup, choices: Choices | None = None, wrap: Wrap | None = None
    ) -> None:
        """`wrap` may put a function of its own around each."""
        self.choices, self.is_wrapped = choices or Choices({}, {}), wrap is not None
        self._setup, self._wrap, self.device = setup, wrap, setup.device
        self._bound: dict[Operation, Kernel] = {}

    def of(self, operation: Operation) -> Kernel:
        if operation not in self._bound:
            kernel = self._by_rows(operation)
            self._bound[operation] = self._wrap(operation, kernel) if self._wrap else kernel
        return self._bound[operation]

    def _by_rows(self, operation: Operation) -> Kernel:
        chosen, rows_of = self.choices.of(operation), operation.rows_of
        kernels = {site: bind(operation, site, name, self._setup) for site, name in chosen.items()}
        if len(set(kernels.values())) <= 1:
            return next(iter(kernels.values()), operation.reference)

        @cache
        def kernel_for(rows: int) -> Kernel:
            return kernels[site_for(rows, list(kernels))]

        return lambda *arguments: kernel_for(rows_of(arguments))(*arguments)
