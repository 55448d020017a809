"""The families, by the architecture that config.json names."""

from vllm_rocm.models.bloom import Bloom
from vllm_rocm.models.ernie import Ernie, ErnieMoe
from vllm_rocm.models.family import Model
from vllm_rocm.models.gpt2 import GPT2
from vllm_rocm.models.granite_moe import GraniteMoe
from vllm_rocm.models.llama import Llama
from vllm_rocm.models.mistral import Mistral
from vllm_rocm.models.mixtral import Mixtral
from vllm_rocm.models.opt import OPT
from vllm_rocm.models.qwen2 import Qwen2
from vllm_rocm.models.qwen3 import Qwen3
from vllm_rocm.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Model]] = {
    "BloomForCausalLM": Bloom,
    "BloomModel": Bloom,  # what some of Bloom's own configs say
    "Ernie4_5ForCausalLM": Ernie,
    "Ernie4_5_MoeForCausalLM": ErnieMoe,
    "GPT2LMHeadModel": GPT2,
    "GraniteMoeForCausalLM": GraniteMoe,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "OPTForCausalLM": OPT,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
}
