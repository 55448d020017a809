"""The wrappers whose images the engine takes, by architecture."""

from vllm_rocm.layers.vision import Vision
from vllm_rocm.models.vision import ernie, gemma, qwen, smolvlm

VISIONS: dict[str, type[Vision]] = {
    "Ernie4_5_VLMoeForConditionalGeneration": ernie.ErnieVision,
    "Ernie4_5_VL_MoeForConditionalGeneration": ernie.ErnieVision,
    "Gemma3ForConditionalGeneration": gemma.Gemma3Vision,
    "Gemma4ForConditionalGeneration": gemma.Gemma4Vision,
    "Gemma4UnifiedForConditionalGeneration": gemma.Gemma4UnifiedVision,
    "Idefics3ForConditionalGeneration": smolvlm.SmolVision,
    "Qwen2_5_VLForConditionalGeneration": qwen.Qwen25Vision,
    "Qwen3VLForConditionalGeneration": qwen.Qwen3Vision,
    "Qwen3VLMoeForConditionalGeneration": qwen.Qwen3MoeVision,
    "Qwen3_5ForConditionalGeneration": qwen.Qwen35Vision,
    "Qwen3_5MoeForConditionalGeneration": qwen.Qwen35MoeVision,
    "SmolVLMForConditionalGeneration": smolvlm.SmolVision,
}
