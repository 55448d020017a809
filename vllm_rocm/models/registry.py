"""The families, by the architecture that config.json names."""

from typing import Any

from vllm_rocm.config import ModelConfig
from vllm_rocm.models.bert import Bert, Roberta
from vllm_rocm.models.bloom import Bloom
from vllm_rocm.models.deepseek import DeepseekV3, DeepseekV32, Glm5
from vllm_rocm.models.deepseek_v4 import DeepseekV4
from vllm_rocm.models.ernie import Ernie, ErnieMoe
from vllm_rocm.models.ernie_vl import ErnieVl
from vllm_rocm.models.family import Model
from vllm_rocm.models.gemma import Gemma2, Gemma3
from vllm_rocm.models.gemma4 import Gemma4
from vllm_rocm.models.glm4_moe import Glm4Moe
from vllm_rocm.models.gpt2 import GPT2
from vllm_rocm.models.gpt_oss import GptOss
from vllm_rocm.models.granite_moe import GraniteMoe
from vllm_rocm.models.kimi_linear import KimiLinear
from vllm_rocm.models.llama import Llama
from vllm_rocm.models.minimax_m2 import MiniMaxM2
from vllm_rocm.models.minimax_m3 import MiniMaxM3
from vllm_rocm.models.ministral3 import Ministral3
from vllm_rocm.models.mistral import Mistral
from vllm_rocm.models.mixtral import Mixtral
from vllm_rocm.models.opt import OPT
from vllm_rocm.models.phi3 import Phi3
from vllm_rocm.models.qwen2 import Qwen2
from vllm_rocm.models.qwen3 import Qwen3
from vllm_rocm.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from vllm_rocm.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Model]] = {
    "BertModel": Bert,
    "BloomForCausalLM": Bloom,
    "BloomModel": Bloom,  # what some of Bloom's own configs say
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "DeepseekV4ForCausalLM": DeepseekV4,
    "Ernie4_5ForCausalLM": Ernie,
    "Ernie4_5_MoeForCausalLM": ErnieMoe,
    "Ernie4_5_VLMoeForConditionalGeneration": ErnieVl,  # whose text model has no name of its own
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Glm4MoeForCausalLM": Glm4Moe,
    "Glm4MoeLiteForCausalLM": DeepseekV3,
    "GlmMoeDsaForCausalLM": Glm5,
    "GPT2LMHeadModel": GPT2,
    "GptOssForCausalLM": GptOss,
    "GraniteMoeForCausalLM": GraniteMoe,
    "KimiLinearForCausalLM": KimiLinear,
    "LlamaForCausalLM": Llama,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    "MiniMaxM3SparseForCausalLM": MiniMaxM3,
    "MiniMaxM3VLForCausalLM": MiniMaxM3,  # as transformers saves it
    "Ministral3ForCausalLM": Ministral3,
    "MinistralForCausalLM": Mistral,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "OPTForCausalLM": OPT,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "RobertaModel": Roberta,
    "XLMRobertaModel": Roberta,
}
# Models that hold a text model beside towers for images or sound.
# Each has the type that its `text_config` has if it names none.
WRAPPERS = {
    "Ernie4_5_VLMoeForConditionalGeneration": "ernie4_5_vl_moe_text",
    "Ernie4_5_VL_MoeForConditionalGeneration": "ernie4_5_vl_moe_text",  # transformers' former name
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Gemma4ForConditionalGeneration": "gemma4_text",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified_text",
    "Idefics3ForConditionalGeneration": "llama",
    "KimiK25ForConditionalGeneration": "deepseek_v3",
    "Kimi_K25ForConditionalGeneration": "deepseek_v3",  # as transformers saves it
    "KimiK3ForConditionalGeneration": "kimi_linear",
    "MiniMaxM3SparseForConditionalGeneration": "minimax_m3_vl_text",
    "Mistral3ForConditionalGeneration": "mistral",
    "Qwen2_5_VLForConditionalGeneration": "qwen2",
    "Qwen3VLForConditionalGeneration": "qwen3",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_moe",
    "Qwen3_5ForConditionalGeneration": "qwen3_5_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe_text",
    "SmolVLMForConditionalGeneration": "llama",
}


def own_family(hf: Any) -> type[Model]:
    """For a family's constants. `Model` has those of an architecture that is not listed."""
    return FAMILIES.get(hf.architectures[0], Model)


def family_of(model: ModelConfig) -> type[Model]:
    if not model.is_fallback:
        return FAMILIES[model.architecture]
    from vllm_rocm.models.fallback.family import fallback_family  # imports transformers' models

    return fallback_family(model.hf_config, model.max_model_len)
