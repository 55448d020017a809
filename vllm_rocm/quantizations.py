"""The values of the option `quantization`."""

QUANTIZATIONS = (
    *("fp8", "compressed-tensors", "quark", "mxfp4", "mxfp8"),
    *("awq", "gptq", "auto-round", "modelopt"),
)
# vLLM's names for its kernels, and for its own readers.
QUANTIZATION_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
    "gpt_oss_mxfp4": "mxfp4",
    "inc": "auto-round",
    "moe_wna16": "integers",
}
