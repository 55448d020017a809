"""Starting engines, and asking transformers what they should say."""

import random

import torch
import transformers

from vllm_rocm import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def start(model, **options):
    defaults = {"dtype": "float32", "num_gpu_blocks_override": 128, "max_num_seqs": 16}
    return LLM(model, **defaults | {"block_size": 16} | options)


def greedy(max_tokens=12, **options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | options, max_tokens=max_tokens)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(2, 384), k=length) for length in lengths]


def complete(llm, prompt, params):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def tokens_of(llm, prompts, params):
    return [o.outputs[0].token_ids for o in llm.generate(prompts, params, use_tqdm=False)]


def metric(llm, name):
    return sum(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


def worker_of(llm):
    return llm._engine.executor.worker


def choices_of(llm):
    """They outlive the engine, whose worker is emptied once nothing holds `llm`."""
    return worker_of(llm).choices


def cache_scales(worker):
    """Of each layer of a Llama or a Gemma."""
    return [layer.attention.paged.params.cache_scales for layer in worker.runner.model.layers]


def record_logits(worker):
    """A list that gains the logits of every later step."""
    model, seen = worker.runner.model, []
    compute = model.logits

    def recording(hidden):
        logits = compute(hidden)
        seen.append(logits.float().cpu().clone())
        return logits

    model.logits = recording
    return seen


def load_oracle(model, dtype=torch.float32):
    """Only transformers' eager attention applies a cap."""
    options = {"dtype": dtype, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options).eval()


def oracle_tokens(model, prompt, count, adjust=lambda logits, output: logits):
    """Greedy decoding that ignores EOS. `adjust` may change each step's logits."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
        # Some releases of transformers lose the context where LongRoPE switches.
        use_cache="longrope" not in str(getattr(model.config, "rope_parameters", "")),
        logits_processor=[lambda so_far, x: adjust(x[0], so_far[0, len(prompt) :].tolist())[None]],
    )
    return output[0, len(prompt) :].tolist()


PROMPT = random_prompts(40)[0]


def logits_of(llm, steps=1):
    """Of PROMPT's last token, and of further steps that are all given token 7."""
    logits = record_logits(worker_of(llm))
    tokens_of(llm, [PROMPT], greedy(steps, allowed_token_ids=[7]))
    return torch.cat(logits)


def first_logits(model, **options):
    return logits_of(start(model, **options))


def force_triton(monkeypatch, *names):
    """On a CPU they then run in the interpreter, where each costs seconds."""
    for name in names:
        flag = "VLLM_USE_TRITON_FLASH_ATTN" if name == "FLASH" else f"VLLM_ROCM_TRITON_{name}"
        monkeypatch.setenv(flag, "1")


def assert_agrees(llm, oracle):
    """In its greedy tokens and their log-probabilities."""
    found = complete(llm, PROMPT, greedy(4, logprobs=0))
    tokens = list(found.token_ids)
    with torch.no_grad():
        logits = oracle(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -len(tokens) :]
    best = logits.log_softmax(-1).max(-1)
    assert tokens == best.indices.tolist()
    ours = [step[token].logprob for step, token in zip(found.logprobs, tokens, strict=True)]
    torch.testing.assert_close(torch.tensor(ours), best.values, atol=1e-4, rtol=0)
