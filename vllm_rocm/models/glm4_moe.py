"""GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped attention that turns half of each head."""

from typing import Any

from vllm_rocm.models.deepseek import DeepseekMoe


class Glm4Moe(DeepseekMoe):
    ROTATES_PARTLY = True

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        eps = hf.rms_norm_eps if hf.use_qk_norm else None
        return {"qkv_bias": hf.attention_bias, "head_norm_eps": eps, "rotated": self.rotated}
