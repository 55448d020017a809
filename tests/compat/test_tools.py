"""What lm-eval, LangChain, outlines and TRL ask of vllm. docs/ecosystem.md has their versions."""

import gc
import re
import weakref

import pytest
import torch
import transformers

from tests.support.engines import PROMPT, greedy, load_oracle, oracle_tokens, start, tokens_of
from tests.support.tiny_models import BOS, edit_json, write_tokenizer

SMALL = {"num_gpu_blocks_override": 128}
CHAT = [{"role": "user", "content": "Hello"}]


def test_lm_eval_scores_token_prompts(tiny):
    from vllm import LLM, SamplingParams, TokensPrompt
    from vllm.lora.request import LoRARequest

    assert LoRARequest("finetuned", 1, "a/folder").lora_path == "a/folder"
    unset = "revision tokenizer tokenizer_revision max_model_len max_num_seqs quantization"
    llm = LLM(
        model=str(tiny),
        dtype="float32",
        tokenizer_mode="auto",
        trust_remote_code=False,
        tensor_parallel_size=1,
        seed=1234,
        enable_lora=False,
        max_lora_rank=16,
        **dict.fromkeys(unset.split()) | SMALL,
    )
    assert llm.llm_engine.model_config.max_model_len == 256
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    (output,) = llm.generate(
        [TokensPrompt(prompt_token_ids=PROMPT)],
        sampling_params=[params],
        use_tqdm=False,
        lora_request=None,
    )
    expected = load_oracle(tiny)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    first, *scores = output.prompt_logprobs
    assert first is None
    for token, score, row in zip(PROMPT[1:], scores, expected[:-1], strict=True):
        assert score[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert max(score, key=lambda each: score[each].logprob) == row.argmax()


def test_lm_eval_gets_the_engines_tokenizer_and_template(tiny, llm):
    from vllm.renderers.hf import resolve_chat_template
    from vllm.tokenizers import get_tokenizer

    tokenizer = get_tokenizer(tiny, tokenizer_mode="auto", trust_remote_code=False, revision=None)
    assert (tokenizer.name_or_path, tokenizer.truncation_side) == (str(tiny), "left")
    config = llm.llm_engine.model_config
    given = {"tokenizer": tokenizer, "chat_template": None, "tools": None, "model_config": config}
    text = tokenizer.apply_chat_template(
        CHAT,
        tokenize=False,
        add_generation_prompt=True,
        chat_template=resolve_chat_template(**given),
    )
    (output,) = llm.chat(CHAT, greedy(1), use_tqdm=False)
    assert tokenizer([text], add_special_tokens=False).input_ids == [output.prompt_token_ids]
    tokenizer.chat_template = None  # a base model
    assert resolve_chat_template(**given) is None


@pytest.mark.parametrize("names_its_tokens", [True, False])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_lm_evals_add_bos_token_is_obeyed(tmp_path, add_bos_token, names_its_tokens):
    from vllm.tokenizers import get_tokenizer

    write_tokenizer(tmp_path)
    if not names_its_tokens:
        edit_json(tmp_path / "tokenizer_config.json", "eos_token")
    ids = get_tokenizer(tmp_path, add_bos_token=add_bos_token)("Hello").input_ids
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, add_bos_token=add_bos_token)
    assert ids == theirs("Hello").input_ids
    assert (ids[0] == BOS) == add_bos_token


def test_langchain_passes_the_fields_that_are_annotated(vllm, llm):
    given = {"n": 1, "best_of": None, "max_tokens": 4, "top_k": -1, "top_p": 1.0, "temperature": 0}
    given |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "stop": None, "ignore_eos": True}
    given |= {"use_beam_search": False, "logprobs": None}
    assert given.keys() <= vllm.SamplingParams.__annotations__.keys()
    assert tokens_of(llm, ["Hi"], vllm.SamplingParams(**given)) == tokens_of(llm, ["Hi"], greedy(4))


@pytest.mark.parametrize(
    "constraint", [{"regex": "[1-9][+][1-9]"}, {"grammar": '?start: N "+" N\nN: /[1-9]/'}]
)
def test_outlines_copies_the_params_and_adds_a_constraint(llm, constraint):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    given = SamplingParams(temperature=0.5, seed=1, n=3, stop=["x"])
    fields = {name: getattr(given, name) for name in given.__struct_fields__}
    assert SamplingParams(**fields) == given
    params = SamplingParams(
        **fields | {"structured_outputs": StructuredOutputsParams(**constraint)}
    )
    assert llm.get_tokenizer().get_chat_template()
    (output,) = llm.chat(messages=CHAT, sampling_params=params)
    assert [bool(re.fullmatch(r"\d\+\d", each.text)) for each in output.outputs] == [True] * 3


def test_scripts_free_an_engine_as_in_vllm(tiny):
    from vllm.distributed.parallel_state import destroy_model_parallel

    llm = start(tiny)
    llm.cycle, engine = llm, weakref.ref(llm.llm_engine)
    destroy_model_parallel()
    assert tokens_of(llm, [PROMPT], greedy(2)) == [oracle_tokens(load_oracle(tiny), PROMPT, 2)]
    gc.collect()  # so that only a full collection finds it from now on
    del llm
    destroy_model_parallel()
    assert engine() is None


def test_what_trl_imports_for_its_server_mode_is_refused_when_it_is_used():
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine
    from vllm.utils.network_utils import get_ip

    with pytest.raises(NotImplementedError, match=r"no counterpart of vllm\.utils\.network_utils"):
        get_ip()
    with pytest.raises(NotImplementedError, match="NCCLTrainerWeightTransferEngine"):
        NCCLTrainerWeightTransferEngine.trainer_init(None, client=None)


@pytest.mark.parametrize("sleeps", [False, True])
def test_trl_gives_a_colocated_engine_its_weights(vllm, tiny, tmp_path, monkeypatch, sleeps):
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
    from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient
    from vllm.distributed.weight_transfer.inproc_engine import (
        InprocTrainerInitInfo,
        InprocTrainerWeightTransferEngine,
    )

    trained = load_oracle(tiny)

    class Source(WeightSource):
        def iter_full(self):
            for name, weight in trained.named_parameters():
                meta = ParamMeta(name, weight.dtype, tuple(weight.shape))
                yield meta.name, weight.data.to(meta.dtype)

    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    llm = start(
        tiny,
        enable_sleep_mode=sleeps,
        distributed_executor_backend="external_launcher",
        logprobs_mode="processed_logprobs",
        enable_extensible_kv_cache=False,
        weight_transfer_config={"backend": "inproc"},
    )
    transfer = InprocTrainerWeightTransferEngine.trainer_init(
        InprocTrainerInitInfo(rank=0), client=LLMWeightSyncClient(llm), source=Source()
    )
    prompts = [{"prompt_token_ids": PROMPT}]
    params = vllm.SamplingParams(temperature=0.7, top_k=0, min_p=0.0, max_tokens=4, logprobs=0)
    for _ in range(2):
        for weight in trained.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        if sleeps:
            llm.sleep(level=2)
            llm.wake_up(tags=["weights"])
        transfer.send_weights()
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        if sleeps:
            llm.wake_up(tags=["kv_cache"])
        (made,) = llm.generate(prompts, sampling_params=params, use_tqdm=False)[0].outputs
        logits = trained(torch.tensor([PROMPT + made.token_ids])).logits[0, len(PROMPT) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)
        for token, score, row in zip(made.token_ids, made.logprobs, expected, strict=True):
            assert list(score) == [token]
            assert score[token].rank >= 1
            assert score[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
