"""What a second run keeps, runs again or refuses. All runs share one engine, which is quicker."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.batches import SAMPLE, request, results_in, texts_in
from tests.support.tiny_models import edit_json, edit_weights, write_model
from vllm_rocm import AsyncLLMEngine, EngineArgs, SamplingParams
from vllm_rocm.entrypoints import ray_data
from vllm_rocm.entrypoints.batch import provenance
from vllm_rocm.entrypoints.batch.inputs import Input
from vllm_rocm.entrypoints.batch.output_file import open_output
from vllm_rocm.entrypoints.batch.results import Result, Results
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.server.service import ServiceOptions
from vllm_rocm.envs import Env
from vllm_rocm.weights import identity

pytestmark = pytest.mark.xdist_group("batch_resume")
IN, OUT, MODEL = Path("in"), Path("out"), Path("model")
A, B, C = map(request, "abc")
HOT = request("hot", temperature=-1)


@pytest.fixture(scope="module")
def engine(tiny):
    engine = AsyncLLMEngine(EngineArgs(tiny, dtype="float32", num_gpu_blocks_override=512))
    yield engine
    engine.shutdown()


@pytest.fixture
def run(engine, tiny, tmp_path, monkeypatch):
    """Runs these lines, or else the last ones, in a folder with a copy of the model."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, MODEL)
    client = engine._client
    monkeypatch.setattr(client, "shutdown", lambda: None)

    def start(args, adapters):
        fitted = min(args.max_model_len or 256, 16 * (args.num_gpu_blocks_override or 16))
        monkeypatch.setattr(client, "max_model_len", fitted)
        return client

    monkeypatch.setattr(service_flags, "EngineClient", start)

    def run(*lines, flags="", model=MODEL, output=OUT):
        if lines:
            IN.write_text("\n".join(lines))
        return main(["run-batch", str(model), "-i", str(IN), "-o", str(output), *flags.split()])

    return run


def outcomes():
    return sorted((result["custom_id"], not result["error"]) for result in results_in(OUT))


def test_a_seeded_job_repeats_in_any_order_and_its_samples_differ(run):
    lines = [request(str(n), prompt=["the", "the"], n=2, **SAMPLE) for n in range(8)]
    assert run(*lines, flags="--seed=0", output="whole") == 0
    assert run(*lines[5:], flags="--seed=0") == run(*lines[::-1], flags="--seed=0") == 0
    assert texts_in(OUT) == texts_in(Path("whole"))
    assert run(flags="--seed=1", output="other") == run(output="unseeded") == 0
    files = map(texts_in, map(Path, ("whole", "other", "unseeded")))
    assert len({text for texts in files for line in texts.values() for text in line}) == 3 * 32


def test_a_lines_own_seed_wins_over_the_jobs(run):
    assert run(*(request(name, seed=5, **SAMPLE) for name in "ab"), flags="--seed=0") == 0
    assert texts_in(OUT)["a"] == texts_in(OUT)["b"]


@pytest.mark.parametrize("kind", ["dict", "table"])
def test_seeded_rows_of_a_dataset_repeat_on_any_replica_and_differ(engine, monkeypatch, kind):
    shaped = dict if kind == "dict" else pytest.importorskip("pyarrow").table
    engine_seeds = []
    monkeypatch.setattr(ray_data, "start_replica", lambda start: start())
    monkeypatch.setattr(ray_data, "AsyncLLMEngine", lambda a: engine_seeds.append(a.seed) or engine)

    async def texts(seed, *batches):
        replica, found = ray_data.LLMPredictor("model", SamplingParams(**SAMPLE), seed=seed), []
        for keys in batches:
            async for rows in replica(shaped({"prompt": ["the"] * len(keys), "key": keys})):
                found += map(str, rows["generated_text"])
        return found

    whole = asyncio.run(texts(0, [0, 1, 2, 3]))
    assert asyncio.run(texts(0, [3], [2, 1])) + asyncio.run(texts(0, [0])) == whole[::-1]
    twins = asyncio.run(texts(0, [7, 7], [8], [8])) + asyncio.run(texts(0, [7, 7]))
    assert len({*whole, *twins, *asyncio.run(texts(1, [0, 1, 2, 3]))}) == 4 + 6 + 4
    assert set(engine_seeds) == {None}


def change_one_weight():
    edit_weights(MODEL, lambda tensors: tensors["lm_head.weight"][100, 7].add_(1))


def drop_a_merge():
    rules = json.loads((MODEL / "tokenizer.json").read_text())["model"]
    edit_json(MODEL / "tokenizer.json", model=rules | {"merges": rules["merges"][:-1]})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_one_weight, "weights"),
        (drop_a_merge, "tokenizer"),
        (lambda: edit_json(MODEL / "tokenizer_config.json", eos_token="<s>"), "tokenizer"),
        (lambda: (MODEL / "chat_template.jinja").write_text("{{ messages }}"), "chat_template"),
        (lambda: edit_json(MODEL / "generation_config.json", top_k=3), "generation_config"),
        (lambda: edit_json(MODEL / "generation_config.json", eos_token_id=5), "generation_config"),
        (lambda: edit_json(MODEL / "config.json", rms_norm_eps=0.1), "config"),
        ("--load-format=dummy", "weights"),
        ("--chat-template={{messages}}", "chat_template"),
        ('--override-generation-config={"top_k":3}', "generation_config"),
        ("--seed=0", "seed (from the default to 0)"),
        ("--dtype=half", "dtype (from the default to float16)"),
        ("--kv-cache-dtype=fp8", "kv_cache_dtype (from the default to fp8)"),
        ("--response-role=bot", "response_role (from the default to bot)"),
        ("--max-model-len=64", "max_model_len (from 256 to 64)"),
    ],
)
def test_a_change_of_the_answers_is_refused_by_name(run, capsys, change, named):
    assert run(A, HOT) == 0
    before = OUT.read_bytes()
    if callable(change):
        change()
    assert run(A, HOT, B, flags="" if callable(change) else change) == 1
    assert f"What changed: {named}. " in capsys.readouterr().err
    assert OUT.read_bytes() == before


def test_speed_placement_and_secrets_neither_refuse_a_resume_nor_reach_the_output(run, monkeypatch):
    assert run(A, flags="--hf-token=hush1") == 0
    moved = write_model(Path("elsewhere"), shard_size="100kB")
    edit_json(moved / "config.json", transformers_version="9")
    monkeypatch.setenv("VLLM_API_KEY", "hush2")
    monkeypatch.setenv("VLLM_ROCM_GRAPHS", "0")
    flags = "-tp 2 --max-num-seqs=3 --enforce-eager --max-logprobs=50 --hf-token=hush3"
    assert run(A, B, flags=flags, model=moved) == 0
    assert outcomes() == [("a", True), ("b", True)]
    assert "hush" not in OUT.read_text()


def test_every_setting_is_classified():
    names = {field.name for group in (EngineArgs, ServiceOptions, Env) for field in fields(group)}
    classified = (*provenance.BY_VALUE, *provenance.BY_WHAT_THEY_LOAD, *provenance.HARMLESS)
    assert sorted(classified) == sorted(names), "Does it change answers? See batch/provenance.py"


def test_a_setting_that_nobody_classified_counts_and_is_not_shown(tiny):
    @dataclass(frozen=True)
    class Newer(ServiceOptions):
        novelty: str = ""

    old, default, given = (
        provenance.provenance_of(EngineArgs(tiny), options)
        for options in (ServiceOptions(()), Newer(()), Newer((), novelty="hush"))
    )
    assert not provenance.changes(old, default)
    assert provenance.changes(old, given).startswith("novelty")
    assert "hush" not in str(given)


def test_weights_that_change_while_an_engine_starts_are_refused(run, engine, monkeypatch, capsys):
    client = engine._client
    monkeypatch.setattr(service_flags, "EngineClient", lambda *_: change_one_weight() or client)
    assert run(A) == 1
    assert "what the job began with: weights" in capsys.readouterr().err
    assert not OUT.read_bytes()


def test_a_large_tensor_is_sampled_from_its_first_byte_to_its_last():
    assert identity._pieces(0, 2**30, 3) == [(0, 4096), (2**29 - 2048, 4096), (2**30 - 4096, 4096)]


def test_failed_lines_run_again_once_the_context_or_the_flags_admit_them(run):
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = {"messages": [{"role": "user", "content": "hi"}], "tools": tools}
    lines = [A, request("long", prompt="~" * 99), request("tools", "/v1/chat/completions", **chat)]
    assert run(*lines, flags="--max-model-len=64") == run(flags="--max-model-len=64") == 0
    assert outcomes() == [("a", True), ("long", False), ("tools", False)]
    (good,) = (result for result in results_in(OUT) if not result["error"])
    assert run(flags="--enable-auto-tool-choice --tool-call-parser=hermes") == 0
    assert outcomes() == [("a", True), ("long", True), ("tools", True)]
    assert good in results_in(OUT)


def test_a_context_is_compared_with_the_one_that_fitted_the_cache(run):
    assert run(A, request("long", prompt=[5] * 99), flags="--num-gpu-blocks-override=4") == 0
    assert outcomes() == [("a", True), ("long", False)]
    assert run(flags="--num-gpu-blocks-override=16 --max-model-len=128") == 0
    assert outcomes() == [("a", True), ("long", True)]
    assert [result["made_with"]["max_model_len"] for result in results_in(OUT)] == [64, 128]


def test_a_smaller_cache_fails_only_the_lines_that_it_cuts_or_refuses(run):
    lines = [A, B, request("long", prompt=[5] * 99)]
    for name, length, most in [("cut", 56, None), ("exact", 48, None), ("own", 56, 8)]:
        lines.append(request(name, prompt=[5] * length, max_tokens=most, ignore_eos=True))
    assert run(A) == run(*lines, flags="--num-gpu-blocks-override=4") == 0
    errors = {each["custom_id"]: each["error"] for each in results_in(OUT) if each["error"]}
    assert errors.keys() == {"cut", "long"}
    for error in errors.values():
        assert "64 tokens, which is all that its KV cache holds" in error["message"]
    assert run() == 0
    assert len(texts_in(OUT)) == len(results_in(OUT)) == len(lines)


def test_a_few_blocks_between_starts_or_replicas_fail_no_line(run):
    IN.write_text("\n".join(map(request, "abcd")))
    with open_output(OUT) as output:
        results = Results(output, Input(IN, ""), dict)
        for number, context in enumerate([30_000, 29_840, 29_500, 29_200], 1):
            results.add(Result(number, "id", context, str(number), lacked_context=True))
    assert outcomes() == [("1", True), ("2", True), ("3", True), ("4", False)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([HOT, A], [request("hot"), A], {"a": [True], "hot": [True]}),
        ([HOT], [request("hot")], {"hot": [True]}),
        ([HOT, A], [A], {"a": [True]}),
        ([B[:9], B[9:], A], [B, A], {"a": [True], "b": [True]}),
        ([HOT, A], [B, C, A], {"a": [True], "b": [True], "c": [True]}),
        ([A, A], [A, B], {"a": [True], "b": [True]}),
        (["{", A], [request("a", n=2), A], {"a": [False, True]}),
    ],
    ids=["mended", "alone", "removed", "joined", "split", "renamed", "mended into a repeat"],
)
def test_mending_a_line_keeps_the_good_results(run, before, after, expected):
    assert run(*before) == 0
    good = [result for result in results_in(OUT) if not result["error"]]
    assert run(*after) == 0
    assert results_in(OUT)[: len(good)] == good
    assert outcomes() == [(name, each) for name, all_ in expected.items() for each in all_]


@pytest.mark.parametrize(("before", "after"), [([A, HOT], [request("a", n=2), HOT]), ([HOT], [A])])
def test_the_results_of_other_lines_are_left_alone(run, capsys, before, after):
    assert run(*before) == 0
    written = OUT.read_bytes()
    assert run(*after) == 1
    assert "is no result for this input" in capsys.readouterr().err
    assert OUT.read_bytes() == written


def test_a_half_done_file_without_made_with_resumes_and_keeps_its_results(run):
    """run-batch wrote it before results had that field. It ends in a line that was cut."""
    shutil.copy(Path(__file__).with_name("half_done_version_1.jsonl"), OUT)
    good = OUT.read_bytes().splitlines(keepends=True)[1]
    assert run(A, HOT, B) == 0
    assert OUT.read_bytes().startswith(good)
    assert outcomes() == [("a", True), ("b", True), ("hot", False)]
    for result in results_in(OUT):
        assert result.keys() - {"made_with"} == json.loads(good).keys()
        assert result["response"].keys() == {"status_code", "request_id", "body"}
        assert result["format_version"] == 1
    change_one_weight()
    assert run() == 1


@pytest.mark.parametrize(
    ("save", "name"), [(torch.save, "pytorch_model.bin"), (save_file, "model.safetensors")]
)
def test_the_digests_that_results_hold_stay_the_same_in_every_release(tmp_path, save, name):
    (tmp_path / "config.json").write_text('{"b": 1, "a": [2.5], "use_cache": true}')
    tensors = {"large": torch.arange(2**22, dtype=torch.int32), "small": torch.tensor(1.0)}
    save(tensors, tmp_path / name)
    assert identity.config_digest(EngineArgs(tmp_path))[:12] == "e29416a8e900"
    assert identity.weights_digest(EngineArgs(tmp_path))[:12] == "607496eb0682"


def test_a_file_cut_at_any_byte_keeps_every_whole_result(run):
    assert run(A, HOT, B) == 0
    whole, source = OUT.read_bytes(), Input(IN, str(MODEL))
    made_with = results_in(OUT)[0]["made_with"]
    good = [line for line in whole.splitlines() if not json.loads(line)["error"]]
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in {*range(45), *range(0, len(whole), 97), *ends, *(at + 9 for at in ends)}:
        OUT.write_bytes(whole[:size])
        with open_output(OUT) as output:
            count = Results(output, source, lambda: made_with).count
        expected = [line + b"\n" for line in good if line in whole[:size]]
        assert (count, OUT.read_bytes()) == (len(expected), b"".join(expected))


def test_a_run_that_ends_while_it_removes_errors_loses_nothing(run, monkeypatch):
    OUT.symlink_to("real")
    assert run(A, HOT) == 0
    OUT.chmod(0o600)
    before = OUT.read_bytes()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt)
        assert run() == 130
    assert OUT.read_bytes() == before
    Path(".real.tmp").write_text("what a kill leaves")
    assert run(A, request("hot")) == 0
    assert outcomes() == [("a", True), ("hot", True)]
    assert sorted(os.listdir()) == ["in", "model", "out", "real"]
    assert OUT.is_symlink()
    assert OUT.stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_be_replaced_is_added_to(run):
    assert run(A, HOT) == 0
    Path(".out.tmp").mkdir()
    assert run(A, HOT, B) == 0
    assert outcomes() == [("a", True), ("b", True), ("hot", False)]


def test_a_result_that_comes_twice_is_written_once(run):
    IN.write_text(A)
    with open_output(OUT) as output:
        results = Results(output, Input(IN, ""), dict)
        assert [results.add(Result(1, "id", 256, "a")) for _ in "12"] == [True, False]
    assert outcomes() == [("a", True)]


def test_standard_output_that_is_appended_to_a_file_resumes(run):
    OUT.write_text("a heading with no end")
    original = os.dup(1)
    try:
        with OUT.open("ab") as file:
            os.dup2(file.fileno(), 1)
        assert run(A, HOT, output="/dev/stdout") == run(A, HOT, B, output="/dev/stdout") == 0
    finally:
        os.dup2(original, 1)
        os.close(original)
    heading, *lines = OUT.read_text().splitlines()
    assert heading == "a heading with no end"
    assert sorted(json.loads(line)["custom_id"] for line in lines) == ["a", "b", "hot"]


NOISY_WRITER = """
import subprocess, sys
from pathlib import Path
from vllm_rocm.entrypoints.batch.output_file import open_output
print("before", file=sys.stderr)
with open_output(Path(sys.argv[1])) as output:
    with subprocess.Popen("for n in $(seq 999); do printf out; printf err >&2; done", shell=True):
        for _ in range(20):
            output.write(b"R" * 99_999 + b"\\n")
print("after", file=sys.stderr)
"""


@pytest.mark.parametrize(
    "redirection",
    [
        "/dev/stdout >f 2>&1",
        "/dev/stdout >f 2>f",
        "/dev/stdout >>f",
        "/dev/stdout 2>&1 | cat >f",
        "/dev/stdout | cat >f",
        "/dev/stderr 2>f",
        "/dev/fd/3 3>f",
        "f >f 2>&1",
    ],
)
def test_nothing_overwrites_a_result_or_cuts_into_it(tmp_path, redirection):
    (tmp_path / "writer.py").write_text(NOISY_WRITER)
    command = f"{sys.executable} writer.py {redirection}"
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, capture_output=True)
    text = (tmp_path / "f").read_text()
    assert text.splitlines().count("R" * 99_999) == 20
    has_log = "2>" in redirection
    assert (text.count("err"), text.count("after")) == (999 * has_log, has_log)
    assert has_log or "out" not in text
