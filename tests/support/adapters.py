"""LoRA adapters in PEFT's files, and the models that they are merged into."""

import copy
import json
import re

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from vllm_rocm.lora.request import LoRARequest

# All that the engine does not multiply as a plain linear layer.
NOT_ADAPTED = r"lm_head|kv_b_proj|o_a_proj|router|\.gate$|shared_expert_gate"


def write_adapter(folder, base, number=1, rank=4, targets=".", **settings):
    """Returns its request, and a copy of `base` with it merged."""
    merged, tensors, noise = copy.deepcopy(base), {}, torch.Generator().manual_seed(number)
    for name, module in merged.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D)
        if is_linear and re.search(targets, name) and not re.search(NOT_ADAPTED, name):
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            down = torch.randn(rank, weight.shape[1], generator=noise) * weight.shape[1] ** -0.5
            up = torch.randn(len(weight), rank, generator=noise) * 0.2 * rank**-0.5
            weight += (2 * up @ down).to(weight)
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    (folder := folder / f"adapter{number}").mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, number, str(folder)), merged


def adapted_tokens(llm, prompts, params, lora_request):
    outputs = llm.generate(prompts, params, lora_request=lora_request, use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs]
