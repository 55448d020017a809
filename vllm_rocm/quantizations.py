"""The values of the option `quantization`."""

QUANTIZATIONS = (
    *("fp8", "compressed-tensors", "quark", "mxfp4", "mxfp8"),
    *("awq", "gptq", "auto-round", "modelopt"),
)
# These quantize plain weights as they load. The last two are vLLM's old and new name for one thing.
ON_LOAD = ("fp8", "int4", "ptpc_fp8", "fp8_per_channel")
# vLLM's names for its kernels, and for its own readers.
QUANTIZATION_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
    "gpt_oss_mxfp4": "mxfp4",
    "inc": "auto-round",
    "moe_wna16": "integers",
}
