import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import SAMPLE, request, results_in, texts_in
from tests.support.servers import SMALL, children_of, has_ended, wait_until
from vllm_rocm.entrypoints.batch.inputs import Input
from vllm_rocm.entrypoints.batch.output_file import open_output
from vllm_rocm.entrypoints.cli.main import main


def test_each_bad_line_gets_its_own_error_and_the_run_succeeds(tiny, tmp_path, capsys):
    lines = [
        request("good"),
        "",
        request("url", "/v1/moderations"),
        request("streams", stream=True),
        '{"custom_id": "cut',
        request("good"),
        request("hot", temperature=-1),
        request("bytes", prompt="STRAY"),
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}]),
        request("reply", "/v1/responses", prompt=None, input="hi", max_output_tokens=2),
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig").replace(b"STRAY", b"\xe9"))
    command = ["run-batch", str(tiny), "-i", str(source), "-o", str(target), *SMALL]
    assert main(command) == 0
    results = results_in(target)
    good = {r["custom_id"]: r["response"]["body"]["object"] for r in results if not r["error"]}
    assert good == {"good": "text_completion", "chat": "chat.completion", "reply": "response"}
    errors = {r["error"]["line"]: r["error"]["message"] for r in results if r["error"]}
    causes = {3: "url", 4: "stream", 5: "JSON", 6: "same custom_id", 7: "temperature", 8: "UTF-8"}
    assert errors.keys() == causes.keys()
    assert all(
        errors[n].startswith(f"Line {n}: ") and cause in errors[n] for n, cause in causes.items()
    )
    assert "9 requests, 6 failed" in capsys.readouterr().err


@pytest.mark.slow
def test_400_samples_killed_and_resumed_twice_are_all_there_and_all_differ(tiny, tmp_path):
    source, target, names = tmp_path / "in", tmp_path / "out", list(map(str, range(400)))
    source.write_text("\n".join(request(name, **SAMPLE) for name in names), encoding="utf-16")
    command = ["run-batch", str(tiny), "-i", str(source), "-o", str(target), *SMALL]
    with subprocess.Popen([sys.executable, "-m", "vllm_rocm", *command]) as process:
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 40, 300)
        (engine,) = children_of(process.pid)
        process.kill()
    wait_until(lambda: has_ended(engine))
    first = target.read_bytes().rpartition(b"\n")[0]
    assert first.count(b"\n") < 300
    assert main(command) == 0
    # What a second kill would leave, in the middle of a write.
    target.write_bytes(second := b"".join(target.read_bytes().splitlines(True)[:350])[:-30])
    assert main(command) == 0
    assert all(map(target.read_bytes().startswith, (first, second.rpartition(b"\n")[0])))
    assert sorted(result["custom_id"] for result in results_in(target)) == sorted(names)
    assert len(set(texts_in(target).values())) == 400


@pytest.mark.parametrize(
    "content", ["notes", "notes\n", "\n", '{"id":"batch_req_1_0"}\n', '{"id":"batch_req_ab"}', None]
)
def test_a_file_that_is_not_its_own_output_is_left_alone(tmp_path, content, capsys):
    source = tmp_path / "in.jsonl"
    source.write_text(request("a"))
    target = source if content is None else tmp_path / "out"
    target.write_text(before := content or source.read_text())
    assert main(["run-batch", "/absent", "-i", str(source), "-o", str(target)]) == 1
    assert "is no result for this input" in capsys.readouterr().err
    assert target.read_text() == before


def test_half_a_character_spoils_only_its_line_and_a_list_is_refused(tmp_path):
    (path := tmp_path / "in").write_bytes("{}\n{}".encode("utf-16") + b"x")
    assert [line.text for line in Input(path, "").lines_without(bytes(3))] == ["{}", "{}\udc80"]
    assert Input(path, "a/").digests == Input(path, "a").digests != Input(path, "b").digests
    path.write_text("[\n{}\n]")
    with pytest.raises(ValueError, match="one object on each line"):
        Input(path, "")


def test_a_compressed_file_is_refused_but_a_nul_further_on_is_left_to_its_line(tmp_path):
    (path := tmp_path / "in").write_bytes(gzip.compress(request("a").encode()))
    with pytest.raises(ValueError, match="so it is not text"):
        Input(path, "")
    path.write_text(f"{request('a')}\n\0\n")
    assert Input(path, "").count == 2


def test_two_runs_cannot_write_one_file(tmp_path):
    (path := tmp_path / "out").write_text("error\nresult\n")
    with open_output(path) as first:
        for _ in ("as it was", "once it is replaced"):
            with pytest.raises(ValueError, match="Another run"):
                open_output(path).__enter__()
            assert first.keep_only(bytes(line == b"result\n" for line in first.lines()))


@given(
    st.lists(st.text(st.characters(codec="utf-8")), max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path_factory, texts, encoding, newline):
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    path.write_bytes("".join(f"{line}{newline} {newline}" for line in lines).encode(encoding))
    assert [line[:2] for line in Input(path, "").lines_without(bytes(9))] == [
        (2 * i + 1, t) for i, t in enumerate(lines)
    ]
