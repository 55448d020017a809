import shutil

import pytest
import transformers
from tokenizers import Tokenizer, normalizers

from tests.support.engines import SMOL, start
from tests.support.servers import serving
from tests.support.tiny_models import TEMPLATE, byte_level_tokenizer, edit_json
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.text import chat
from vllm_rocm.text.encoding import encode
from vllm_rocm.text.tokenizer import load_tokenizer

TEXT = "The quick brown fox\n\n1. jumps"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def load(folder, **options):
    return load_tokenizer(EngineArgs(folder, **options))


def ids_of(tokenizer, text=TEXT):
    return encode(tokenizer, text, add_special_tokens=True)


def chat_ids(tokenizer, **options):
    messages = [{"role": "user", "content": TEXT}]
    return chat.to_prompt(tokenizer, messages, None, options)["prompt_token_ids"]


@pytest.mark.hub
def test_smollm2_keeps_its_rule_for_digits():
    assert ids_of(load(SMOL), "Steps:\n\n1. Mix") == [21831, 42, 1116, 33, 30, 18212]


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "Own"])
def test_tokenizer_json_decides_whatever_class_is_named(folder, name):
    rules = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rules.normalizer = normalizers.Lowercase()
    expected = rules.encode(TEXT).ids
    rules.enable_truncation(3)
    rules.enable_padding(length=50, pad_id=1, pad_token="</s>")
    rules.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    tokenizer = load(folder)
    assert tokenizer.backend_tokenizer.encode(TEXT).ids == ids_of(tokenizer) == expected


def test_the_class_names_the_special_tokens_that_the_files_do_not(folder):
    rules = byte_level_tokenizer()
    rules.add_special_tokens(["<|endoftext|>"])
    rules.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    tokenizer = load(folder)
    assert tokenizer.eos_token_id == rules.token_to_id("<|endoftext|>")
    assert ids_of(tokenizer) == rules.encode(TEXT).ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("whole", [True, False], ids=["tokenizer.json", "vocab.json"])
def test_every_file_may_have_a_byte_order_mark_and_crlf(folder, encoding, whole):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(f"tools\n{TEMPLATE}")
    (folder / "special_tokens_map.json").write_text('{"pad_token": "</s>"}')
    (folder / "added_tokens.json").write_text("{}")
    if not whole:
        (folder / "tokenizer.json").unlink()
        byte_level_tokenizer().model.save(str(folder))
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    plain = transformers.AutoTokenizer.from_pretrained(folder)
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jinja", ".txt"):
            path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    marked = load(folder)
    assert chat_ids(marked) == chat_ids(plain) != chat_ids(plain, tools=[{}])
    assert chat_ids(marked, tools=[{}]) == chat_ids(plain, tools=[{}])
    assert marked.special_tokens_map == plain.special_tokens_map


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_loads_alone(folder, model_type):
    import sentencepiece

    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.split("\n")),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True
    )
    original = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    tokenizer = load(folder)
    assert ids_of(tokenizer) == original.encode(TEXT, add_bos=True)
    assert tokenizer.decode(ids_of(tokenizer), skip_special_tokens=True) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"version', r"tokenizer\.json is not valid JSON"),
        ("tokenizer.json", b"{}", r"added_tokens.*tokenizer\.json"),
        ("tokenizer_config.json", b"[]", r"tokenizer_config\.json must hold a JSON object"),
        ("tokenizer_config.json", b'{"model_max_length": "9"}', r"config\.json must be a number"),
        ("special_tokens_map.json", b"", r"special_tokens_map\.json is not valid JSON"),
        ("chat_template.jinja", b"caf\xe9", r"chat_template\.jinja, line 1: not UTF-8"),
        ("tokenizer.model", b"version 1", r"tokenizer\.model is damaged"),
        ("other.txt", b"", r"there is no tokenizer\.json"),
    ],
)
def test_a_faulty_file_is_named(folder, name, content, message):
    if name in ("tokenizer.model", "other.txt"):
        (folder / "tokenizer.json").unlink()
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_the_template_of_a_processor_serves_if_the_tokenizer_has_none(folder):
    (folder / "chat_template.json").write_text('{"chat_template": "{{ other }}"}')
    assert load_tokenizer(EngineArgs(str(folder))).chat_template == TEMPLATE
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert load_tokenizer(EngineArgs(str(folder))).chat_template == "{{ other }}"


def test_the_settings_may_name_a_version_of_tokenizer_json(tiny, folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")
    edit_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])
    assert ids_of(load(folder)) == ids_of(load(tiny))


def test_a_broken_link_to_a_legacy_file_matters_only_if_that_names_the_tokens(folder):
    (folder / "special_tokens_map.json").symlink_to("lost")
    assert load(folder).eos_token == "</s>"
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(ValueError, match="broken link"):
        load(folder)


OWN_CLASS = """
from transformers import TokenizersBackend

class Own(TokenizersBackend):
    is_own = True
"""


@pytest.mark.parametrize("trust", [False, True])
def test_a_class_of_the_models_own_runs_only_if_trusted(tiny, folder, trust):
    (folder / "own.py").write_text(OWN_CLASS)
    classes = {"AutoTokenizer": [None, "own.Own"]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=classes)
    tokenizer = load(folder, trust_remote_code=trust)
    assert hasattr(tokenizer, "is_own") == trust
    assert ids_of(tokenizer) == ids_of(load(tiny))


def test_a_model_with_no_template_says_what_to_pass_and_still_completes(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    messages = [{"role": "user", "content": "a"}]
    with pytest.raises(ValueError, match="chat_template=FILE"):
        start(folder).chat(messages)
    with serving(tmp_path, folder) as server:
        refusal = server.post("/v1/chat/completions", 400, messages=messages)
        assert "--chat-template FILE" in refusal["error"]["message"]
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["choices"]


@pytest.mark.parametrize(("thinks", "end"), [(False, "</think>"), (True, "<think>")])
def test_deepseek_v32_gets_a_template(folder, thinks, end):
    edit_json(folder / "config.json", model_type="deepseek_v32")
    (folder / "chat_template.jinja").unlink()
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    options = {"add_generation_prompt": True, "enable_thinking": thinks}
    expected = f"<s>0<|User|>1<|Assistant|></think>2</s><|User|>3<|Assistant|>{end}"
    assert chat.render(load(folder), messages, None, options).text == expected.replace(
        "|", "\uff5c"
    )
