"""A real Ray, which we start, and which talks to nothing outside this machine."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.batches import SAMPLE, request, results_in, texts_in
from tests.support.engines import complete, greedy, random_prompts, start, tokens_of
from tests.support.families import MODELS
from tests.support.ranks import EIGHT_HEADS, ranks_of, start_on
from tests.support.servers import SMALL, descendants, has_ended, listening, wait_until
from tests.support.tiny_models import write_model
from vllm_rocm import SamplingParams
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.ray_data import LLMPredictor, connect

ray = pytest.importorskip("ray")
usage_lib = pytest.importorskip("ray._common.usage.usage_lib")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")  # never a cluster that the developer has running
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 4}')
        connect()
        yield
        ray.shutdown()


def running(module, below=None):
    return [pid for pid, words in descendants(below or os.getpid()).items() if module in words]


def busiest_engine(below=None):
    """Another may still be starting. This one has sent the most messages."""

    def writes(pid):
        return int(re.search(r"syscw: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])

    return max(running("vllm_rocm.engine.process", below), key=writes)


def test_it_listens_on_loopback_and_its_workers_find_the_users_home():
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == str(Path.home())
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
    assert not usage_lib.usage_stats_enabled()
    ours = [*running("gcs_server"), *running("raylet"), *running("ray::")]
    assert {address for pid in ours for address in listening(pid)} == {"127.0.0.1"}


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_give_one_ranks_tokens_and_a_killed_one_is_named(size, tmp_path):
    dense = write_model(tmp_path / "dense", num_key_value_heads=1, **EIGHT_HEADS)
    experts = write_model(tmp_path / "moe", "qwen3_moe", **MODELS["qwen3-moe"][1] | EIGHT_HEADS)
    llm = start(dense, tensor_parallel_size=size, distributed_executor_backend="ray")
    prompts, beams = random_prompts(3, 20), SamplingParams(n=3, use_beam_search=True)
    for params in (greedy(), beams):
        assert tokens_of(llm, prompts, params) == tokens_of(start(dense), prompts, params)
    for whole in (False, True):
        llm = start_on(ranks_of(llm), experts, enable_expert_parallel=whole)
        assert tokens_of(llm, prompts, greedy()) == tokens_of(start(experts), prompts, greedy())
    pids = running("rank_process", below=min(running("raylet")))
    assert len(pids) == size
    os.kill(pids[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"Rank \d died with signal 9"):
        tokens_of(llm, prompts, greedy())
    wait_until(lambda: all(map(has_ended, pids)) and ray.available_resources().get("CPU") == 4)


def test_more_ranks_than_the_cluster_has_are_refused(tmp_path):
    model = write_model(tmp_path, **EIGHT_HEADS)
    with pytest.raises(ValueError, match="needs 8 CPUs, but the Ray cluster has 4"):
        start(model, tensor_parallel_size=8, distributed_executor_backend="ray")


def test_a_dataset_loses_and_doubles_no_row_when_a_replica_is_killed(tiny, llm):
    prompts = [f"the {number}" for number in range(599)] + ["~" * 999]
    options = {"dtype": "float32", "num_gpu_blocks_override": 256}
    dataset = ray.data.from_items(
        [{"prompt": p, "key": None if "3" in p else 2**60 + 1} for p in prompts],
        override_num_blocks=60,
    )
    rows = dataset.map_batches(
        LLMPredictor,
        fn_constructor_kwargs={"model": str(tiny), "sampling_params": greedy(40), **options},
        compute=ray.data.ActorPoolStrategy(size=2),
        batch_size=10,
        batch_format="pyarrow",
    ).iter_rows()
    rows = iter(rows)
    found = [next(rows)]
    os.kill(killed := busiest_engine(), signal.SIGKILL)
    found += rows
    assert has_ended(killed)
    assert sorted(row["prompt"] for row in found) == sorted(prompts)
    by_prompt = {row["prompt"]: row for row in found}
    assert {row["key"] for row in found} == {None, 2**60 + 1}
    assert "max_model_len" in by_prompt[prompts[-1]]["error"]
    assert [row["finish_reason"] for row in found].count("length") == 599
    assert by_prompt["the 7"]["generated_text"] == complete(llm, "the 7", greedy(40)).text


def test_a_replica_inherits_the_environment_and_its_refusal_is_one_line(
    tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    (source := tmp_path / "in").write_text("{}")
    flags = ["-dp", "2", "--num-gpu-blocks-override=1", "--max-model-len=512"]
    assert (
        main(["run-batch", str(tiny), "-i", str(source), "-o", str(tmp_path / "out"), *flags]) == 1
    )
    assert "error: A replica did not start: The KV cache holds 16 tokens" in capsys.readouterr().err


def test_a_batch_resumes_at_another_size_after_the_job_and_a_replica_were_killed(tiny, tmp_path):
    source, target, names = tmp_path / "in", tmp_path / "out", list(map(str, range(3000)))
    printable = {"prompt": "the", "max_tokens": 7, "allowed_token_ids": list(range(2, 96))}
    lines = [request(name, **SAMPLE | printable) for name in names]
    source.write_text("\n".join([*lines, lines[0]]))
    command = ["run-batch", str(tiny), "-i", str(source), "-o", str(target), *SMALL, "--seed=1"]

    def written():
        return target.read_bytes().count(b"\n") if target.exists() else 0

    with subprocess.Popen([sys.executable, "-m", "vllm_rocm", *command, "-dp", "2"]) as job:
        wait_until(written, 300)
        os.kill(busiest_engine(below=job.pid), signal.SIGKILL)
        before = written()
        wait_until(lambda: written() > before + 200, 300)
        family = descendants(job.pid)
        job.kill()
    wait_until(lambda: all(map(has_ended, family)), 120)
    assert written() < len(names)
    assert main([*command, "--data-parallel-size=3"]) == 0
    results = results_in(target)
    assert sorted(each["custom_id"] for each in results if not each["error"]) == sorted(names)
    assert [each["error"]["line"] for each in results if each["error"]] == [3001]
    assert len(set(texts_in(target).values())) == len(names)
