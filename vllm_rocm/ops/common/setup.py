"""A device and the user's flags, as operations ask about them."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_rocm import cache_dir
from vllm_rocm.config import Fp8Config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env, Switch
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.ops.common.site import TRITON
from vllm_rocm.platforms import native


class Rival(NamedTuple):
    name: str
    fits: bool  # this device and these shapes
    flag: Switch = None


@dataclass(frozen=True)
class Setup:
    device: DeviceSpec
    env: Env

    def runs_native(self, dtype: str) -> bool:
        return self.device.runs_native and dtype != "float32"

    def runs_native_matrices(self, dtype: str) -> bool:
        return self.runs_native(dtype) and self.device.matrix_instructions is not None

    def runs_triton(self, dtype: str) -> bool:
        """Triton's interpreter gets bfloat16 wrong."""
        return self.device.runs_triton and (self.device.is_gpu or dtype != "bfloat16")

    def multiplies(self, input_form: Fp8Config | None) -> bool:
        """False if a flag quantizes the activations on a card that cannot multiply them."""
        return not (input_form and self.device.is_gpu and self.device.fp8_format is None)

    def triton_prompts(self, *, has_fused: bool) -> Switch:
        """Recipes switch it off to get the vendor's attention, and never mean the reference."""
        flag = self.env.triton_prefill_attention
        return flag if flag or has_fused or self.env.fused_attention is False else None

    def rank(self, *rivals: Rival) -> tuple[str, ...]:
        """Those that may run, in order. A forced kernel has no rival that is not forced too."""
        eligible = [rival for rival in rivals if rival.fits and not self.env.reference_kernels]
        forced = [rival.name for rival in eligible if rival.flag]
        # The interpreter is only for tests, so it has to be asked for.
        unforced = [
            rival.name
            for rival in eligible
            if rival.flag is None and (self.device.is_gpu or rival.name != TRITON)
        ]
        return tuple(forced or unforced)

    def library(self) -> Library:
        library = native.load(self.device, self.env)
        library.launches_early.value = self._launches_early
        return library

    def prepare_triton(self) -> None:
        import triton

        from vllm_rocm.kernels.triton.early import EARLY

        triton.knobs.language.default_fp_fusion = True  # the default, until Triton 3.10
        EARLY.clear()
        EARLY.update({"launch_pdl": True} if self._launches_early else {})
        if self.device.is_gpu and self.env.triton_cache_dir is None:
            # Without this, Triton would export the folder as if the user had chosen it.
            exporting, triton.knobs.propagate_env = triton.knobs.propagate_env, False
            triton.knobs.cache.dir = str(cache_dir.writable(self.env, "triton"))
            triton.knobs.propagate_env = exporting

    @property
    def _launches_early(self) -> bool:
        return self.device.launches_early and self.env.early_launch is not False
