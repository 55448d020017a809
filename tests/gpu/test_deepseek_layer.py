"""One layer of DeepSeek-R1 at its full size, as one rank of 8 sees it, in its published FP8."""

import pytest
import torch
import transformers

from tests.support.engines import greedy, random_prompts, start, tokens_of, worker_of
from vllm_rocm import EngineArgs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.worker.divergence import compare_with_references

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_it_runs_in_graphs_and_every_kernel_agrees_with_its_reference(cache, tmp_path):
    """The config's defaults are R1's sizes."""
    shares = {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_intermediate_size": 256}
    config = transformers.DeepseekV3Config(
        num_hidden_layers=1, first_k_dense_replace=0, vocab_size=129280 // 8, **shares
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    del model
    options = {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": cache}
    llm = start(tmp_path, skip_tokenizer_init=True, num_gpu_blocks_override=512, **options)
    worker = worker_of(llm)
    assert {each.name for each in worker.choices.on_references()} <= {"linear"}
    assert worker.weight_bytes > 257 * 3 * 7168 * 256
    before = worker.runner.graphs.replays
    outputs = tokens_of(llm, random_prompts(3000, 300, 33), greedy(24))
    assert [len(each) for each in outputs] == [24] * 3
    assert worker.runner.graphs.replays - before == 23
    checked = resolve_config(EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options))
    assert compare_with_references(checked, random_prompts(200)[0]).first_beyond_tolerance is None
