"""The wrappers whose images the engine takes, by architecture."""

from vllm_rocm.layers.vision import Vision
from vllm_rocm.models.vision import gemma, qwen

VISIONS: dict[str, type[Vision]] = {
    "Gemma3ForConditionalGeneration": gemma.Gemma3Vision,
    "Gemma4ForConditionalGeneration": gemma.Gemma4Vision,
    "Gemma4UnifiedForConditionalGeneration": gemma.Gemma4UnifiedVision,
    "Qwen2_5_VLForConditionalGeneration": qwen.Qwen25Vision,
    "Qwen3VLForConditionalGeneration": qwen.Qwen3Vision,
    "Qwen3VLMoeForConditionalGeneration": qwen.Qwen3MoeVision,
    "Qwen3_5ForConditionalGeneration": qwen.Qwen35Vision,
    "Qwen3_5MoeForConditionalGeneration": qwen.Qwen35MoeVision,
}
