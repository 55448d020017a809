"""Sleep frees what the engine holds, and waking brings back the same tokens."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.draft_head import write_model_with_head
from tests.support.engines import (
    PROMPT,
    greedy,
    load_oracle,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.fake_graphs import fake_graphs
from tests.support.servers import serving
from tests.support.training import load, trained
from vllm_rocm.kernels.encodings.base import tensors_of
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.weights import offload
from vllm_rocm.worker import graphs, worker

PROMPTS = random_prompts(3, 40)


@pytest.fixture(scope="module")
def expected(tiny):
    return [oracle_tokens(load_oracle(tiny), prompt, 12) for prompt in PROMPTS]


@pytest.fixture
def llm(tiny, monkeypatch):
    fake_graphs(monkeypatch)
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    monkeypatch.setattr(offload, "_CHUNK_BYTES", 50_001)  # so that weights span several
    return start(tiny, enable_sleep_mode=True)


def held_bytes(llm):
    tensors = (t for each in worker_of(llm).weights.parameters for t in tensors_of(each.value))
    return sum(t.nbytes if t.is_mkldnn else t.untyped_storage().nbytes() for t in tensors)


@pytest.mark.parametrize(
    "order", [[None], [["weights"], ["kv_cache"]], [["kv_cache"], ["weights"]]]
)
def test_level_1_frees_all_and_wakes_in_any_order(llm, expected, order):
    for _ in range(2):
        assert tokens_of(llm, PROMPTS, greedy()) == expected
        assert worker_of(llm).runner.graphs.replays
        tables = weakref.ref(worker_of(llm).runner.tables)
        llm.sleep()
        llm.sleep()
        assert (held_bytes(llm), tables()) == (0, None)
        for tags in order:
            assert llm.llm_engine.is_sleeping()
            with pytest.raises(RuntimeError, match="asleep"):
                tokens_of(llm, PROMPTS, greedy())
            assert llm.wake_up(tags) == (tags is order[-1])
        assert llm.wake_up()
        assert not llm.is_sleeping()
    assert tokens_of(llm, PROMPTS, greedy()) == expected
    assert metric(llm, "prefix_cache_hits") == 0


@pytest.mark.parametrize("levels", [[2], [1, 2], [2, 1]])
def test_after_level_2_it_runs_only_once_all_matrices_are_back(llm, tiny, expected, levels):
    matrices = [pair for pair in load_oracle(tiny).named_parameters() if pair[1].ndim == 2]
    for level in levels:
        llm.sleep(level)
    with pytest.raises(RuntimeError, match="weights are asleep"):
        load(llm, matrices)
    llm.wake_up()
    load(llm, matrices[:-1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"1 have not been loaded again, such as lm_head"):
            tokens_of(llm, PROMPTS, greedy())
        llm.sleep(1)
        llm.wake_up()
    load(llm, matrices[-1:])
    assert tokens_of(llm, PROMPTS, greedy()) == expected
    assert worker_of(llm).runner.graphs.replays


def test_level_2_keeps_a_parameter_that_no_name_loads(llm, expected):
    own = worker_of(llm).weights.allocate(Plain("float32"), 4, 8).value.fill_(3)
    llm.sleep(2)
    assert own.untyped_storage().nbytes() == 0
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert own.eq(3).all()
    assert tokens_of(llm, PROMPTS, greedy()) == expected


def test_an_adapter_outlasts_sleep_and_applies_to_new_weights(tiny, tmp_path):
    llm, new = start(tiny, enable_sleep_mode=True, enable_lora=True), trained(load_oracle(tiny))
    request, merged = write_adapter(tmp_path, new)
    adapted_tokens(llm, [PROMPT], greedy(), request)
    llm.sleep(2)
    llm.wake_up()
    load(llm, new.named_parameters())
    assert adapted_tokens(llm, [PROMPT], greedy(), request) == [oracle_tokens(merged, PROMPT, 12)]


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_level_2_keeps_what_makes_drafts(method, tiny, tmp_path):
    folder = write_model_with_head(tmp_path, echo=True) if method == "mtp" else tiny
    drafts = {"method": method, "num_speculative_tokens": 2}
    drafts |= {} if method == "mtp" else {"model": str(tiny)}
    llm = start(folder, enable_sleep_mode=True, speculative_config=drafts)
    params = greedy(30, temperature=1, seed=0)  # a random head's drafts then often pass
    tokens = tokens_of(llm, [PROMPT], params)
    accepted = metric(llm, "spec_decode_num_accepted_tokens")
    assert accepted
    llm.sleep(2)
    llm.wake_up()
    load(llm, load_oracle(folder).named_parameters())
    assert tokens_of(llm, [PROMPT], params) == tokens
    assert metric(llm, "spec_decode_num_accepted_tokens") == 2 * accepted


@pytest.mark.parametrize(
    "where", [(offload.Offload, "_bytes_of"), (worker, "KVCache"), (graphs, "capture")]
)
def test_if_memory_is_short_it_stays_asleep_and_wakes_later(llm, expected, where, monkeypatch):
    def short(*_):
        raise torch.OutOfMemoryError("out of memory")

    llm.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(*where, short)
        with pytest.raises(RuntimeError, match=r"stays asleep.*out of memory"):
            llm.wake_up()
    assert llm.is_sleeping()
    assert worker_of(llm).weights.parameters[0].value.untyped_storage().nbytes() == 0
    assert llm.wake_up()
    assert tokens_of(llm, PROMPTS, greedy()) == expected


@pytest.mark.parametrize("level", [0, 1])
def test_open_requests_are_aborted_or_kept(llm, expected, level):
    engine = llm.llm_engine
    for mode in ("abort", "keep"):
        engine.add_request("open", PROMPTS[1], greedy())
        for _ in range(4):
            engine.step()
        engine.sleep(level, mode)
        assert engine.has_unfinished_requests() == (mode == "keep")
        with pytest.raises(RuntimeError, match="asleep"):
            engine.step()
        engine.wake_up()
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert outputs[0].outputs[0].token_ids == expected[1]


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_server_in_dev_mode_sleeps_and_reloads_its_files(tiny, tmp_path, replicas, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    flags = "--enable-sleep-mode", f"--data-parallel-size={replicas}"
    with serving(tmp_path, tiny, *flags) as server, ThreadPoolExecutor(8) as threads:

        def text(_=None):
            body = {"prompt": PROMPTS[1], "temperature": 0, "max_tokens": 12}
            return server.post("/v1/completions", **body)["choices"][0]["text"]

        before = text()
        server.post("/sleep?level=3", 400)
        for level in (1, 2, 2, 2):
            server.post(f"/sleep?level={level}")
            assert server.post("/wake_up?tags=weights")["status"] == "sleeping"
            assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
            waking = threads.submit(server.post, "/wake_up")
            assert {*threads.map(text, range(7))} == {before}  # none is refused meanwhile
            assert waking.result()["status"] == "awake"


def test_deleting_it_frees_the_weights_without_a_collection(tiny):
    llm = start(tiny, enable_sleep_mode=True)
    weight, config = weakref.ref(worker_of(llm).weights.parameters[0]), llm.llm_engine.model_config
    gc.disable()
    try:
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        tokens_of(llm, PROMPTS, greedy(2))
        del llm
        assert weight() is None
    finally:
        gc.enable()
    assert config.max_model_len == config.hf_config.max_position_embeddings


def test_bad_calls_are_refused_and_change_nothing(llm, tiny, expected):
    for call, message in [
        (lambda: start(tiny).sleep(), "enable_sleep_mode"),
        (lambda: llm.sleep(3), "level"),
        (lambda: llm.sleep(mode="wait"), "mode"),
        (lambda: llm.wake_up(["weight"]), "tags"),
        (lambda: llm.wake_up("weights"), "tags must be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert tokens_of(llm, PROMPTS, greedy()) == expected
