import shutil
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from tests.support.engines import first_logits
from tests.support.hub import DROP, Hub
from tests.support.tiny_models import TEMPLATE, edit_json, write_model
from vllm_rocm.engine.startup import config_without_a_device
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.weights.files import weight_files

NAME = "own/model"
WHOLE = ((5, 6), {"temperature": 0.25}, TEMPLATE, "</s>", 2)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("published"), shard_size="600KB")
    edit_json(folder / "generation_config.json", eos_token_id=[5, 6], temperature=0.25)
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.publish(published)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        retry_at_once = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr(_http, "time", retry_at_once)
        yield hub
        hub.shutdown()


def loaded(config=None, **options):
    config = config or config_without_a_device(EngineArgs(NAME, **options))
    shards, tokenizer, model = weight_files(config.args), load_tokenizer(config.args), config.model
    texts = tokenizer.chat_template, tokenizer.eos_token
    return model.eos_token_ids, model.sampling_defaults, *texts, len(shards)


@pytest.mark.parametrize(
    ("part", "failure"),
    [
        ("generation_config.json", 429),
        ("generation_config.json", 503),
        ("generation_config.json", DROP),
        ("tokenizer_config.json", 503),
        ("tokenizer.json", 429),
        ("chat_template.jinja", DROP),
        ("model.safetensors.index.json", 503),
        ("model-00002-of-00002.safetensors", 429),
        ("/", 429),
    ],
)
def test_a_failure_is_an_error_until_the_file_arrives(hub, part, failure):
    message = "hub" if "/" in part else f"{part} of {NAME} could not be fetched"
    for failing in (part, "/"):  # what was cached meanwhile does not pass for the whole model
        hub.failures = {failing: failure}
        with pytest.raises((OSError, ValueError), match=message):
            loaded()
    hub.failures = {}
    assert loaded() == WHOLE


@pytest.mark.parametrize("failure", [429, 503, DROP, "offline"])
@pytest.mark.parametrize("cached_by", ["the engine", "another program"])
def test_a_cached_model_starts_without_the_hub(hub, published, monkeypatch, failure, cached_by):
    if cached_by == "the engine":
        loaded()
    else:  # which keeps no list of the files
        for path in published.iterdir():
            huggingface_hub.hf_hub_download(NAME, path.name)
    hub.failures, hub.paths = {"/": failure}, []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    assert loaded() == WHOLE
    assert not (failure == "offline" and hub.paths)


@pytest.mark.parametrize("failures", [{"/tree/": 429}, {"/tree/": 404}, {"/api/": 429}])
@pytest.mark.parametrize("cached", [(), ("config.json", "model*", "tokenizer*")])
def test_with_no_list_files_are_asked_for_by_name(hub, published, monkeypatch, failures, cached):
    for pattern in cached:
        for path in published.glob(pattern):
            huggingface_hub.hf_hub_download(NAME, path.name)
    hub.failures = failures | {"generation_config.json": 503}
    with pytest.raises(OSError, match=r"generation_config\.json .*503"):
        loaded()
    hub.failures = failures
    monkeypatch.setattr(_http.time, "sleep", (waits := []).append)
    assert (loaded(), waits) == (WHOLE, [])
    hub.paths = []
    assert loaded() == WHOLE
    assert not [path for path in hub.paths if "model.safetensors" in path]  # its 404 is cached


def test_only_shards_with_no_index_need_the_list(hub, published, tmp_path):
    lacking = shutil.ignore_patterns("*.index.json")
    hub.publish(shutil.copytree(published, tmp_path / "bare", ignore=lacking))
    hub.failures = {"/tree/": 429}
    with pytest.raises(OSError, match=r"(?s)no index.*failed to list.*429"):
        loaded()


def test_a_tokenizers_own_code_needs_no_list(hub, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "own")
    (folder / "base.py").write_text("from transformers import TokenizersBackend as Base")
    (folder / "own.py").write_text("from .base import Base\nclass Own(Base): pass")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    (folder / "config.json").unlink()
    hub.publish(folder)
    hub.failures = {"/api/": 429}
    assert type(load_tokenizer(EngineArgs(NAME, trust_remote_code=True))).__name__ == "Own"


@pytest.mark.parametrize("offline", [True, False])
def test_a_snapshot_may_lack_legacy_token_files(hub, published, tmp_path, monkeypatch, offline):
    folder = shutil.copytree(published, tmp_path / "legacy")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    hub.publish(folder)
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["special_tokens_map.json"])
    hub.failures = {"/": 503}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert loaded() == WHOLE


def test_offline_an_uncached_model_is_not_said_to_lack_a_file(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"could not be fetched.*(?i:offline)"):
        loaded()


def test_files_that_the_model_lacks_are_absent(hub, published, tmp_path):
    lacking = shutil.ignore_patterns("generation_config.json", "*.jinja", "*.index.json")
    hub.publish(shutil.copytree(published, tmp_path / "bare", ignore=lacking))
    assert loaded() == ((1,), {}, None, "</s>", 2)


def test_a_tokenizer_needs_no_config_beside_it(hub, published, tmp_path):
    lacking = shutil.ignore_patterns("config.json", "model*")
    hub.publish(shutil.copytree(published, tmp_path / "bare", ignore=lacking))
    config = config_without_a_device(EngineArgs(published, tokenizer=NAME))
    assert (config.args.tokenizer_revision, loaded(config)) == (hub.main, WHOLE)


def test_every_file_comes_from_the_commit_that_was_resolved_first(hub, published, tmp_path):
    drafts = {"model": NAME, "num_speculative_tokens": 1}
    config = config_without_a_device(EngineArgs(NAME, speculative_config=drafts))
    assert config.args.revision == config.draft.args.revision == hub.main
    newer = shutil.copytree(published, tmp_path / "newer")
    (newer / "chat_template.jinja").write_text("{{ newer }}")
    hub.publish(newer)
    assert loaded(config) == WHOLE
    assert loaded()[2] == "{{ newer }}"


def test_an_engine_asks_for_the_branch_once(hub, tiny, tmp_path):
    assert first_logits(NAME, download_dir=tmp_path / "own").equal(first_logits(tiny))
    head_and_get = [f"/{NAME}/resolve/main/config.json"] * 2
    assert [path for path in hub.paths if "main" in path] == head_and_get
    assert not (tmp_path / "cache").exists()
