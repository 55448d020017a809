import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import SMALL, children_of, has_ended, wait_until
from vllm_rocm.entrypoints.batch.inputs import Input
from vllm_rocm.entrypoints.batch.results import open_results
from vllm_rocm.entrypoints.cli.main import main


def request(name, url="/v1/completions", **body):
    body = {"prompt": "the\u2028fox", "max_tokens": 4} | body
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_bad_line_gets_its_own_error_and_the_run_succeeds(tiny, tmp_path, capsys):
    lines = [
        request("good"),
        "",
        request("url", "/v1/embeddings"),
        request("streams", stream=True),
        '{"custom_id": "cut',
        request("good"),
        request("hot", temperature=-1),
        request("bytes", prompt="STRAY"),
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}]),
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig").replace(b"STRAY", b"\xe9"))
    command = ["run-batch", str(tiny), "-i", str(source), "-o", str(target), *SMALL]
    assert main(command) == 0
    results = results_in(target)
    good = {r["custom_id"]: r["response"]["body"]["object"] for r in results if not r["error"]}
    assert good == {"good": "text_completion", "chat": "chat.completion"}
    errors = {r["error"]["line"]: r["error"]["message"] for r in results if r["error"]}
    causes = {3: "url", 4: "stream", 5: "JSON", 6: "same custom_id", 7: "temperature", 8: "UTF-8"}
    assert errors.keys() == causes.keys()
    assert all(
        errors[n].startswith(f"Line {n}: ") and cause in errors[n] for n, cause in causes.items()
    )
    assert main(command) == 0
    assert results_in(target) == results
    assert capsys.readouterr().err.count("8 requests, 6 failed") == 2


def test_a_killed_run_resumes_with_no_result_lost_or_doubled(tiny, tmp_path):
    source, target, names = (
        tmp_path / "in.jsonl",
        tmp_path / "out.jsonl",
        list(map(str, range(600))),
    )
    source.write_text("\n".join(request(name, max_tokens=30) for name in names), encoding="utf-16")
    command = ["run-batch", str(tiny), "-i", str(source), "-o", str(target), *SMALL]
    with subprocess.Popen([sys.executable, "-m", "vllm_rocm", *command]) as process:
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 3, 300)
        (engine,) = children_of(process.pid)
        process.kill()
    wait_until(lambda: has_ended(engine))
    target.write_bytes(earlier := target.read_bytes()[:-30])
    assert earlier.count(b"\n") < 599
    assert main(command) == 0
    assert target.read_bytes().startswith(earlier.rpartition(b"\n")[0])
    assert sorted(result["custom_id"] for result in results_in(target)) == sorted(names)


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


def test_two_runs_cannot_write_one_file(tmp_path):
    with open_results(tmp_path / "out", [0]), pytest.raises(ValueError, match="Another run"):
        open_results(tmp_path / "out", [0]).__enter__()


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
