"""The inputs on which a site's kernels are checked and timed, in the model's real shapes."""

from collections.abc import Callable

from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning.probes import attention, gemms, rows
from vllm_rocm.tuning.probes.inputs import Inputs, Probe

__all__ = ["Inputs", "Probe", "probe_for"]

_PROBES: dict[str, Callable[[Site, Inputs], Probe]] = {
    "linear": gemms.linear,
    "fp8_linear": gemms.fp8_linear,
    "folded_linear": gemms.folded_linear,
    "experts": gemms.experts,
    "fp8_experts": gemms.experts,
    "rope_and_cache": attention.rope_and_cache,
    "decode_attention": attention.decode,
    "prefill_attention": attention.prefill,
    "shared_prefix": attention.shared_prefix,
    "rms_norm": rows.rms_norm,
    "silu_and_mul": rows.silu_and_mul,
    "quantize": rows.quantize,
    "route": rows.route,
    "sample": rows.sample,
}


def probe_for(site: Site, inputs: Inputs) -> Probe:
    return _PROBES[site.operation](site, inputs)
