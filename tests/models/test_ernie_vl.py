"""ERNIE 4.5 VL's files, marks and experts. test_images.py has its schedules."""

import json
import shutil

import pytest
import sentencepiece

from tests.models.test_images import Case
from tests.support.engines import greedy, start, worker_of
from tests.support.ernie_vl import END, MARK, START
from tests.support.tiny_models import edit_json, edit_weights
from tests.support.vision import MODELS, TEMPLATE, picture
from vllm_rocm import EngineArgs
from vllm_rocm.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("model"), "ernie-vl")


@pytest.fixture
def published(case, tmp_path):
    MODELS["ernie-vl"].publish(folder := shutil.copytree(case.folder, tmp_path / "published"))
    return folder


def test_it_loads_under_the_names_of_transformers_modules(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "fused")
    case.oracle.save_pretrained(folder, save_original_format=False)
    case.check(start(folder), 3)
    edit_json(folder / "config.json", architectures=["Ernie4_5_VL_MoeForConditionalGeneration"])
    case.check(start(folder), 3)


def test_its_own_code_is_not_run_even_if_it_is_trusted(case, published):
    (published / "configuration_ernie4_5_vl.py").write_text("raise SystemExit")
    case.check(start(published, trust_remote_code=True), 3)


def test_text_alone_needs_no_experts_for_images(published):
    def strip(tensors):
        for name in [name for name, each in tensors.items() if 16 in each.shape]:
            del tensors[name]

    whole = start(published, language_model_only=True)
    edit_weights(published, strip)
    without = start(published, language_model_only=True)
    assert worker_of(without).weight_bytes == worker_of(whole).weight_bytes
    with pytest.raises(ValueError, match=r"vision_moe\.experts\.0\.gate_proj\.weight is missing"):
        start(published)


def test_the_mark_has_two_spellings_and_needs_its_frame(case):
    llm, prompt = start(case.folder), case.prompts[2]
    text, data = prompt["prompt"].replace(MARK, "<|image@placeholder|>"), prompt["multi_modal_data"]
    for other in ({"prompt": text}, {"prompt_token_ids": llm.get_tokenizer().encode(text)}):
        (output,) = llm.generate(other | {"multi_modal_data": data}, greedy(1), use_tqdm=False)
        assert output.prompt_token_ids == case.inputs(2)["input_ids"][0].tolist()
    for text in (f"a{MARK}b", f"{START}{MARK}", f"{START}{MARK}b", f"a{MARK}{END}"):
        with pytest.raises(ValueError, match=r"must mark each image as <\|IMAGE_START"):
            llm.generate({"prompt": text, "multi_modal_data": {"image": picture(0)}})


@pytest.mark.parametrize("kind", ["image", "image_url"])
def test_a_template_may_read_either_kind_of_part_and_write_the_other_mark(case, kind):
    template = TEMPLATE.replace("'image'", repr(kind))
    template = template.replace("PLACEHOLDER", f"{START}<|image@placeholder|>{END}")
    parts = [{"type": "image_pil", "image_pil": picture(0)}, {"type": "text", "text": "a fox"}]
    llm, conversation = start(case.folder), [{"role": "user", "content": parts}]
    ours, usual = (llm.chat(conversation, greedy(1), chat_template=t)[0] for t in (template, None))
    assert ours.prompt_token_ids == usual.prompt_token_ids


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"moe_num_experts": [6, 4]}, "moe_num_experts"),
        ({"moe_intermediate_size": [48]}, "moe_intermediate_size"),
        ({"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ({"rope_3d": False}, "rope_3d"),
        ({"freq_allocation": 3}, "mrope_section"),
        ({"freq_allocation": 20}, "mrope_section"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(published, change, named):
    edit_json(published / "config.json", **change)
    with pytest.raises(ValueError, match=f"{named} must be"):
        start(published)


@pytest.mark.parametrize("trusted", [False, True])
def test_the_published_tokenizer_is_its_sentencepiece_model(tmp_path, trusted):
    text, first = "User: the 12 quick foxes  jump over 345 lazy dogs\nAssistant: 日本", "<|begin|>"
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text[:-2].split("\n")),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            user_defined_symbols=[first, *"0123456789"],
            normalization_rule_name="identity",
            minloglevel=2,
        )
    own = {"AutoTokenizer": ["processing_ernie4_5_vl.Ernie4_5_VLTokenizer", None]}
    settings = {"auto_map": own, "tokenizer_class": "Ernie4_5_VLTokenizer", "cls_token": first}
    for name, values in {
        "config": {"model_type": "ernie4_5_moe_vl"},
        "tokenizer_config": settings | {"bos_token": "<s>", "eos_token": "</s>"},
        "added_tokens": {MARK: 320, "<|LOC_0|>": 321, START: 322, END: 323},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(values))
    (tmp_path / "processing_ernie4_5_vl.py").write_text("raise SystemExit")
    tokenizer = load_tokenizer(EngineArgs(model=str(tmp_path), trust_remote_code=trusted))
    original = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    ids = tokenizer.encode(first + text + START + MARK + END + text)
    assert ids == [*original.encode(first + text), 322, 320, 323, *original.encode(text)]
    ids = original.encode(f"{first} {text}")  # digits are pieces of the same kind, but not special
    assert tokenizer.decode(ids, skip_special_tokens=True) == f" {text}"


@pytest.mark.slow
def test_ranks_may_hold_whole_experts(case):
    case.check(start(case.folder, tensor_parallel_size=2, enable_expert_parallel=True))
