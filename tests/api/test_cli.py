import io
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import complete, greedy
from vllm_rocm.entrypoints.cli import doctor
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.option_values import size
from vllm_rocm.text_files import read_json, read_lines

SMALL = ["--dtype", "float32", "--num_gpu_blocks_override=64", "--max-num-seqs", "8"]
GREEDY = ["--temperature", "0", "--max-tokens", "5", "--ignore-eos"]


def bench(kind, model, *flags):
    assert main(["bench", kind, str(model), *SMALL, *map(str, flags)]) == 0


def test_generate_takes_arguments_flags_and_a_file(tiny, llm, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text(
        "three\r\n\r\nfo\u2028ur", "utf-8-sig", newline=""
    )
    assert (
        main(
            ["generate", str(tiny), *SMALL, "one", "-p", "two", "-i", str(file), "--json", *GREEDY]
        )
        == 0
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["prompt"] for line in lines] == ["one", "two", "three", "fo\u2028ur"]
    assert lines[0]["text"] == complete(llm, "one", greedy(5)).text


def test_a_switch_swallows_no_prompt_and_the_generation_config_sets_the_limit(tiny, capsys):
    limit = ["--override-generation-config", '{"max_new_tokens": 2}', "--ignore-eos", "--json"]
    assert (
        main(["generate", str(tiny), *SMALL, *limit, "--disable-custom-all-reduce", "a", "b"]) == 0
    )
    assert [
        len(json.loads(line)["token_ids"]) for line in capsys.readouterr().out.splitlines()
    ] == [2, 2]


def test_chat_keeps_the_conversation_and_survives_a_refused_turn(tiny, llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("first\n\n" + "Q" * 300 + "\nsecond\n"))
    assert main(["chat", "--model", str(tiny), *SMALL, *GREEDY, "--system-prompt", "be brief"]) == 1
    history, expected = [{"role": "system", "content": "be brief"}], ""
    printed = capsys.readouterr()
    for message in ("first", "second"):
        history.append({"role": "user", "content": message})
        history.append(
            {"role": "assistant", "content": llm.chat(history, greedy(5))[0].outputs[0].text}
        )
        expected += history[-1]["content"] + "\n"
    assert printed.out == expected
    assert "max_model_len is 256" in printed.err


@pytest.mark.parametrize("backend", ["vllm", "hf"])
def test_bench_throughput_counts_its_tokens(tiny, tmp_path, backend):
    flags = f"--num-prompts 4 --input-len 10 --prefix-len 3 --output-len 5 --backend {backend}"
    bench("throughput", tiny, *flags.split(), "--output-json", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())
    keys = ("format_version", "num_requests", "total_num_tokens")
    assert [results[key] for key in keys] == [1, 4, 72]


def test_bench_throughput_reads_sharegpt(tiny, tmp_path, capsys):
    talks = [{"conversations": [{"value": "QQQQ"}, {"value": "ZZZZZZ"}]}, {"conversations": []}]
    (data := tmp_path / "talks.json").write_text(json.dumps(talks))
    bench("throughput", tiny, "--dataset-path", data, "--num-prompts", 1)
    assert "prompt tokens:  5\nTotal num output tokens:  7" in capsys.readouterr().out


def test_bench_latency_writes_a_profile(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", str(tmp_path))
    bench("latency", tiny, "--output-len", 3, "--num-iters-warmup", 1, "--profile")
    assert "Avg latency" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.pt.trace.json"))) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate /no/such/folder hello", "/no/such/folder does not exist"),
        ("generate model -i /no/such/file", "/no/such/file"),
        ("generate model hello --top-p 2", "top_p"),
        ("generate model hello --enable-mm-embeds", "enable_mm_embeds"),
        ("chat", "model is required"),
    ],
)
def test_a_refusal_is_one_line_and_a_status(words, message, capsys):
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_misspelt_flag_suggests_the_right_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "--max-model-length", "8"])
    assert "Did you mean --max-model-len?" in capsys.readouterr().err


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path_factory, lines, encoding, end):
    (file := tmp_path_factory.getbasetemp() / "lines.txt").write_bytes(
        end.join(lines).encode(encoding)
    )
    assert read_lines(str(file)) == [line for line in lines if line.strip()]


@given(st.integers(0, 10**6), st.sampled_from([("", 1), ("k", 1000), ("K", 1024), ("G", 2**30)]))
def test_sizes_take_a_suffix(number, unit):
    assert size(f"{number}{unit[0]}") == number * unit[1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_refused_and_never_read_in_the_wrong_order(tmp_path, encoding):
    (path := tmp_path / "prompts").write_text("一二三", encoding)
    with pytest.raises(ValueError, match="not UTF-8 text"):
        read_lines(str(path))


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_ends_the_command_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "vllm_rocm", "doctor", "--card=7900xtx"]
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=env, check=False)
    os.close(writer)
    assert ended.returncode == 141
    assert b"Broken" not in ended.stderr


def test_another_broken_pipe_is_still_an_error(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run", Mock(side_effect=BrokenPipeError("to the engine")))
    assert main(["doctor"]) == 1
    assert "to the engine" in capsys.readouterr().err


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deeply_nested_json_is_refused_by_its_files_name(tmp_path, opening):
    (file := tmp_path / "config.json").write_text(opening * 200_000)
    with pytest.raises(ValueError, match=r"config\.json holds JSON that is nested too deeply"):
        read_json(file)
