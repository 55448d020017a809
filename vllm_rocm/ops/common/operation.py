"""What an operation tells dispatch, the first-start check, warm-up and `doctor`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import ALL_ROWS, TRITON, RowRange, Site


@dataclass(frozen=True)
class Operation(ABC):
    """A subclass is an operation, and an instance is one layer's use of it.

    Its fields hold all that its kernels depend on, and must be the same on every rank.
    """

    dtype: str  # the model's

    NAME: ClassVar[str]  # tuning files store it
    TRITON_FLAG: ClassVar[str] = ""  # in `Env`, if its one rival is a Triton kernel for any shape
    OPTIONAL: ClassVar[bool] = False  # layers do without it, unless it has a kernel
    REFERENCE_WAITS: ClassVar[bool] = False  # for the device, and so cannot be in a graph
    CHANGES: ClassVar[tuple[int, ...]] = ()  # the arguments that it writes to
    EXACT: ClassVar[bool] = False  # rounding explains no difference from the reference

    @property
    def name(self) -> str:
        return self.NAME

    @property
    def variant(self) -> str:
        """Layers that differ in this get kernels of their own. Others share a choice."""
        return ""

    @abstractmethod
    def reference(self, *arguments: Any, **keywords: Any) -> Any:
        """In plain torch. It defines the arguments and the result, and is the CPU path."""

    def row_ranges(self) -> Sequence[RowRange]:
        """Each has a kernel of its own."""
        return [ALL_ROWS]

    def rivals(self, setup: Setup, rows: RowRange) -> Sequence[Rival]:
        """The default first."""
        if not self.TRITON_FLAG:
            return []
        return [Rival(TRITON, setup.runs_triton(self.dtype), getattr(setup.env, self.TRITON_FLAG))]

    def sites(self, setup: Setup) -> Iterator[Site]:
        for rows in self.row_ranges():
            yield Site(self.name, setup.rank(*self.rivals(setup, rows)), rows)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        """Of a rival. Import Triton kernels here, since torch may have come without Triton."""
        raise NotImplementedError

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> Sequence[object]:
        """For the Triton kernel's `tiles`, the default first. `search`: for `vllm-rocm tune`."""
        return []

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        raise NotImplementedError

    def warm_up_tokens(self, site: Site) -> Sequence[int]:
        """The sizes of steps that reach all that would otherwise compile while serving."""
        return [site.rows[0]] if TRITON in site.rivals else []

    def warm_up_prompts(self) -> Sequence[int]:
        """Lengths of prompts that take different routes, each with its kernels and its memory."""
        return []

    def fits_prompt_graphs(self, kernel: str) -> bool:
        """False if its layer needs the sizes of a step's prompts on the host."""
        return True

    def scratch_bytes(self, tokens: int) -> int:
        """That its kernels may take besides their results."""
        return 0

    @staticmethod
    def rows_of(arguments: Sequence[Any]) -> int:
        """What decides which site serves a call."""
        rows: int = arguments[0].shape[0]
        return rows

    @property
    def quantizes(self) -> bool:
        """Whether it rounds activations to FP8."""
        return False

    @property
    def reference_warning(self) -> str | None:
        """For a GPU on which the reference has to run."""
        return None

    def scratch_copy(self, arguments: Sequence[Any]) -> list[Any]:
        """Arguments on which the reference can run beside a kernel."""
        return [
            each.clone() if index in self.CHANGES and each is not None else each
            for index, each in enumerate(arguments)
        ]

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        """What is compared after such a run."""
        outputs = [returned, *(arguments[index] for index in self.CHANGES)]
        return [each for each in outputs if each is not None]
