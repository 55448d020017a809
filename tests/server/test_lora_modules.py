"""`--lora-modules`, in a server and in a batch."""

import json
import shutil

import pytest

from tests.support.adapters import write_adapter
from tests.support.batches import request, results_in
from tests.support.engines import PROMPT, load_oracle, oracle_tokens
from tests.support.servers import SMALL, serving
from vllm_rocm.entrypoints.cli.main import main

BODY = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
BODY |= {"return_token_ids": True}


def test_a_request_names_an_adapter_as_its_model(tiny, tmp_path):
    base = load_oracle(tiny)
    (sql, first), (verse, second) = (write_adapter(tmp_path, base, number) for number in (1, 2))
    modules = f"sql={sql.path}", json.dumps({"name": "verse", "path": verse.path})
    flags = "--served-model-name", "base", "--enable-lora", "--lora-modules", *modules
    with serving(tmp_path, tiny, *flags) as server:
        shutil.rmtree(sql.path)
        cards = server.http.get("/v1/models").json()["data"]
        parents = {card["id"]: card.get("parent") for card in cards}
        assert parents == {"base": None, "sql": "base", "verse": "base"}
        for name, oracle in (("sql", first), ("base", base), ("verse", second)):
            reply = server.post("/v1/completions", model=name, **BODY)
            assert reply["model"] == name
            assert reply["choices"][0]["token_ids"] == oracle_tokens(oracle, PROMPT, 6)
        refusal = server.post("/v1/completions", 404, model=verse.path, **BODY)
        assert "base, sql, verse" in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a={0}", "needs --enable-lora"),
        ("--enable-lora --lora-modules {0}", "NAME=PATH"),
        ("--enable-lora --lora-modules a={0} a={0}", "two models have the name 'a'"),
        ("--enable-lora --lora-modules a={0}/absent", "does not exist"),
    ],
)
def test_bad_modules_are_refused_before_an_engine_starts(flags, message, tiny, tmp_path, capsys):
    adapter, _ = write_adapter(tmp_path, load_oracle(tiny))
    assert main(["serve", str(tiny), *flags.format(adapter.path).split()]) != 0
    assert message in capsys.readouterr().err


def test_a_batch_uses_adapters_and_does_not_resume_with_a_changed_one(tiny, tmp_path, capsys):
    adapter, merged = write_adapter(tmp_path, base := load_oracle(tiny))
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(request("a", model="sql", **BODY))
    words = ["run-batch", str(tiny), "-i", str(source), "-o", str(results), *SMALL]
    words += ["--enable-lora", "--lora-modules", f"sql={adapter.path}"]
    assert main(words) == 0
    choice = results_in(results)[0]["response"]["body"]["choices"][0]
    assert choice["token_ids"] == oracle_tokens(merged, PROMPT, 6)
    write_adapter(tmp_path, base, rank=2)
    source.write_text("\n".join(request(name, model="sql", **BODY) for name in "ab"))
    assert main(words) != 0
    assert "adapter sql" in capsys.readouterr().err
