"""The wrappers whose images the engine takes, by architecture."""

from vllm_rocm.layers.vision import Vision
from vllm_rocm.models.vision import qwen

VISIONS: dict[str, type[Vision]] = {
    "Qwen2_5_VLForConditionalGeneration": qwen.Qwen25Vision,
    "Qwen3VLForConditionalGeneration": qwen.Qwen3Vision,
    "Qwen3VLMoeForConditionalGeneration": qwen.Qwen3MoeVision,
    "Qwen3_5ForConditionalGeneration": qwen.Qwen35Vision,
    "Qwen3_5MoeForConditionalGeneration": qwen.Qwen35MoeVision,
}
