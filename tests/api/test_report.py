"""`vllm-rocm report`. One test runs the real engine. In the rest, both engines are mocks."""

import hashlib
import json
import re
import runpy
import signal
import subprocess
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import mock_vllm
from tests.support.engines import start
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.diagnostics.report import failures, markdown, processes
from vllm_rocm.entrypoints.diagnostics.report.workloads import WORKLOADS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def install(folder, name, faults=None):
    (package := folder / name).mkdir(parents=True, exist_ok=True)
    source = Path(mock_vllm.__file__).read_text()
    (package / "__init__.py").write_text(f"{source}\nFAULTS = {faults or {}!r}\n")
    return package


def bare_venv(folder):
    """It has neither vllm_rocm nor torch. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/*/site-packages"))


def check_all_kernels(job, handle):
    """As its child would, if one group always took it down."""
    verdict = {"status": "ok", "error": 0.001, "microseconds": 12.5, "gb_per_s": 900}
    row = {"site": "top_k", "chosen": "triton", "verdicts": {"triton": verdict}}
    for name in (each for each in ("First", "Deadly", "Last") if each not in job["finished"]):
        handle({"begins": name})
        if name == "Deadly":
            return processes.Ending(-signal.SIGABRT, "Queue error")
        handle({"found": {name: {"kernels": [row], "faults": []}}})
    handle({"is_through": True})
    return processes.Ending(0, "")


def read(folder):
    text = (folder / "report.md").read_text(encoding="utf-8")
    return json.loads((folder / "report.json").read_text()), text


def statuses(report, engine):
    return {name: each["status"] for name, each in report["engines"][engine]["results"].items()}


@pytest.fixture(autouse=True)
def _no_python_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def mocked(tmp_path, monkeypatch):
    """Runs the command with mock engines, and checks that crash after they read the model."""
    real_run, packages = processes.run, bare_venv(tmp_path / "venv")

    def run(python, arguments, job, handle):
        if "engine" in job:
            return real_run(python, arguments, job, handle)
        if "finished" in job:
            return check_all_kernels(job, handle)
        handle({"limits": {"vocab_size": 500, "max_model_len": 131072}})
        return processes.Ending(-signal.SIGSEGV, "Memory access fault")

    def report(*flags, ours=None, theirs=None, model="a/model"):
        install(tmp_path / "path", "vllm_rocm", ours)
        if theirs is not None:
            install(packages, "vllm", theirs)
        places = ["--vllm-python", str(tmp_path / "venv"), "--output", str(tmp_path / "report.md")]
        return main(["report", model, *places, *flags]), *read(tmp_path)

    monkeypatch.setattr(processes, "run", run)
    (tmp_path / "path").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "path")
    report.vllm = packages / "vllm"
    return report


def test_a_real_model_is_checked_and_timed_beside_vllm(tiny, tmp_path, monkeypatch):
    vllm = install(bare_venv(tmp_path / "venv"), "vllm")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    python, out = tmp_path / "venv/bin/python", tmp_path / "new/folder"
    flags = f"--dtype float32 --max-num-seqs 16 --shrink 64 --vllm-python {python} --output {out}"
    assert main(["report", str(tiny), *flags.split()]) == 0
    report, text = read(out)
    assert (report["format_version"], report["complete"], report["vocab_size"]) == (1, True, 384)
    assert report["checks"]["kernels"]
    too_long = dict.fromkeys(["long", "prompt60k"], "skipped")
    expected = dict.fromkeys(["startup", *WORKLOADS], "measured") | too_long
    assert statuses(report, "vllm_rocm") == statuses(report, "vllm") == expected
    seen = json.loads((vllm / "seen.json").read_text())
    assert (seen["dtype"], seen["max_model_len"], seen["no_stats"]) == ("float32", 256, "1")
    for words in (
        "divided by 64",
        "It needs a context of 260 tokens, but max_model_len is 256.",
        "`vllm 0.0.mock`",
        "ran without: `max_num_seqs`",
        "No faults found.",
        "(report.svg)",
    ):
        assert words in text
    labels = {each.strip() for each in ElementTree.parse(out / "report.svg").getroot().itertext()}
    assert labels & set(expected) == WORKLOADS.keys() - too_long
    assert (out / "report.svg").stat().st_size < 20_000


def test_only_vllm_is_told_to_send_no_usage_stats(mocked, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    mocked("--workloads", "single", theirs={})
    files = (each / "seen.json" for each in (tmp_path / "path/vllm_rocm", mocked.vllm))
    assert [json.loads(each.read_text())["no_stats"] for each in files] == [None, "1"]


def test_a_lost_workload_costs_no_other(mocked):
    chosen = ["--workloads", "long", "batch32", "single", "samples", "beam"]
    status, report, text = mocked(
        *chosen, ours={32: "memory"}, theirs={16: "short", "cache_tokens": 5000}
    )
    fine = dict.fromkeys(["startup", *chosen[1:]], "measured")
    assert statuses(report, "vllm_rocm") == fine | {"batch32": "skipped"}
    assert statuses(report, "vllm") == fine | {"long": "skipped", "samples": "failed"}
    assert [each["max_model_len"] for each in report["engines"].values()] == [32768, 4352]
    for words in ("did not fit in memory", "KV cache had no room", "tokens came back"):
        assert words in text
    assert status == 1  # for the checks
    assert "Memory access fault" in text


def test_the_longest_prompt_runs_where_the_cache_holds_it(mocked):
    chosen = ["first_token", "agents", "prompt60k"]
    _, report, text = mocked("--workloads", *chosen, theirs={"cache_tokens": 50000})
    fine = dict.fromkeys(["startup", *chosen], "measured")
    assert statuses(report, "vllm_rocm") == fine
    assert statuses(report, "vllm") == fine | {"prompt60k": "skipped"}
    assert [each["max_model_len"] for each in report["engines"].values()] == [65536, 9288]
    assert "60,001 tokens, but the KV cache had no room" in text
    assert re.search(r"`first_token` \| 40 x \(40-274, 1\) \| [\d.]+ ms \| [\d.]+ ms", text)


def test_a_crash_of_vllm_is_quoted_as_text_and_without_secrets(mocked, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-a-variable")
    crash = f"``` <b> from-a-variable https://me:in-a-url@host hf_{'x' * 34}"
    flags = ["--workloads", "single", "--hf-token", "from-a-flag"]
    _, report, text = mocked(*flags, theirs={"crash": crash}, model="`<i>\n# |")
    assert statuses(report, "vllm_rocm") == {"startup": "measured", "single": "measured"}
    assert report["engines"]["vllm"]["status"] == "failed"
    assert "````text\nRootError: ``` <b> [hidden] https://[hidden]@host [hidden] " in text
    assert "49\nThe process ended with signal 9" in text
    assert "`` `<i> # | ``" in text
    assert "from-a-" not in text + json.dumps(report)


def test_a_crash_among_all_kernels_costs_only_its_group(mocked):
    _, report, text = mocked("--workloads", "single")
    counts = {name: len(group["kernels"]) for name, group in report["all_kernels"].items()}
    assert counts == {"First": 1, "Deadly": 0, "Last": 1}
    for words in ("(#all-kernels) found a fault", "Deadly: FAULT", "Queue error", "12.5"):
        assert words in text


def test_a_report_of_the_first_release_still_makes_its_page():
    report = json.loads(Path(__file__).with_name("report_version_1.json").read_text())
    report["checks"]["fit"] = {  # that a GPU's had
        **{"allowed_bytes": 2**34, "weight_bytes": 2**30, "working_bytes": 2**30, "fits": True},
        **{"kv_cache_tokens": 9000, "max_model_len": 256, "smallest_tensor_parallel_size": 1},
    }
    text = markdown.page(report, None)
    assert "| `beam` | 1 x (16, 1), width 8 | " in text
    assert "9,000 tokens of KV cache (context: 256)" in text


def test_without_vllm_the_rest_is_kept(mocked):
    _, report, text = mocked("--workloads", "single")
    assert report["engines"]["vllm"]["status"] == "absent"
    assert "vLLM was not found" in text
    assert "| `single` | 1 x (128, 512) | " in text


def test_ctrl_c_keeps_the_figures_and_ends_the_engines_children(mocked, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    monkeypatch.setattr(processes, "_EXIT_SECONDS", 1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        status, report, text = mocked("--workloads", "single", "batch32", theirs={32: "interrupt"})
    finally:
        signal.signal(signal.SIGINT, before)
    assert (status, report["complete"]) == (130, False)
    assert list(statuses(report, "vllm")) == ["startup", "single"]
    assert "did not finish" in text
    assert "needs matplotlib" in capsys.readouterr().out
    core = Path("/proc", (mocked.vllm / "core.pid").read_text(), "stat")
    assert not core.exists() or ") Z " in core.read_text()


def test_our_own_refusal_of_a_long_context_is_recognised(tiny):
    with pytest.raises(ValueError, match="KV cache") as refusal:
        start(tiny, max_model_len=256, num_gpu_blocks_override=2)
    assert failures.context_is_too_long(str(refusal.value))


def test_a_wrong_interpreter_is_refused_at_once(tmp_path, capsys):
    assert main(["report", "a/model", "--vllm-python", str(tmp_path)]) == 1
    assert "neither an interpreter nor a virtualenv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("single batch32 mixed prefill long samples beam", "e42084ce21027b84"),
        ("first_token agents prompt60k short", "783724b3c7dcfe9b"),
    ],
)
def test_the_race_keeps_the_prompts_of_the_published_figures(names, expected):
    digest = hashlib.sha256()

    class Recording(mock_vllm.LLM):
        def __init__(self):
            pass

        def generate(self, prompts, settings, use_tqdm):
            digest.update(repr((prompts, settings)).encode())
            return super().generate(prompts, settings, use_tqdm)

        def beam_search(self, prompts, params):
            digest.update(repr((prompts, params)).encode())
            return super().beam_search(prompts, params)

    run = runpy.run_path(BENCHMARKS / "race.py")["run"]
    for name in names.split():
        run(mock_vllm.__name__, Recording(), name, 1, 1 << 30)
    assert digest.hexdigest()[:16] == expected


def test_the_race_runs_without_vllm_rocm_and_its_lines_make_a_chart(tmp_path, monkeypatch):
    install(bare_venv(tmp_path / "venv"), "vllm")
    (model := tmp_path / "race/llama-8b").mkdir(parents=True)
    (model / "config.json").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [tmp_path / "venv/bin/python", BENCHMARKS / "race.py", "vllm", "llama-8b", "single"]
    lines = subprocess.check_output(command, text=True)
    assert [json.loads(line)["workload"] for line in lines.splitlines()] == ["startup", "single"]
    (both := tmp_path / "lines").write_text(lines + "log\n" + lines.replace("vllm", "vllm_rocm"))
    flags = ["--title", "$a^$ <b>", "--output", str(picture := tmp_path / "chart.svg")]
    monkeypatch.setattr(sys, "argv", ["chart.py", str(both), *flags])
    runpy.run_path(BENCHMARKS / "chart.py", run_name="__main__")
    labels = set(ElementTree.parse(picture).getroot().itertext())
    assert {"$a^$ <b>", "single", "1.00\N{MULTIPLICATION SIGN}"} <= labels
