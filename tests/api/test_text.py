from types import SimpleNamespace

import pytest

from tests.support.engines import complete, greedy, start
from tests.support.tiny_models import BOS, EOS
from vllm_rocm.sampling_params import RequestOutputKind

HELLO = [{"role": "user", "content": "hello"}]


def stream(llm, prompt, max_tokens, **options):
    engine, deltas = llm.llm_engine, []
    engine.add_request(
        "stream", prompt, greedy(max_tokens, output_kind=RequestOutputKind.DELTA, **options)
    )
    while engine.has_unfinished_requests():
        deltas += [output.outputs[0] for output in engine.step()]
    return deltas


@pytest.fixture(scope="module")
def words(llm):
    """Options under which the model writes whole pieces of words."""
    tokenizer = llm.get_tokenizer()
    pieces = [t for t in range(258, 384) if len(tokenizer.decode(t)) >= 3]
    return {"allowed_token_ids": pieces, "repetition_penalty": 5.0}


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_that_starts_and_ends_inside_tokens_never_leaks(llm, words, include):
    full, decode = complete(llm, "the", greedy(12, **words)), llm.get_tokenizer().decode
    begin, end = len(decode(full.token_ids[:4])) + 1, len(decode(full.token_ids[:7])) - 1
    options = {"stop": full.text[begin:end], "include_stop_str_in_output": include, **words}
    plain, deltas = complete(llm, "the", greedy(12, **options)), stream(llm, "the", 12, **options)
    assert plain.text == "".join(d.text for d in deltas) == full.text[: end if include else begin]
    assert plain.token_ids == [t for d in deltas for t in d.token_ids] == full.token_ids[:7]
    assert (plain.finish_reason, plain.stop_reason) == ("stop", options["stop"])


def test_text_is_held_only_while_it_could_become_a_stop_string(llm, words):
    full = complete(llm, "the", greedy(6, **words))
    assert all(delta.text for delta in stream(llm, "the", 6, stop="#" * 40, **words))
    deltas = stream(llm, "the", 6, stop=full.text + "#", **words)
    assert [delta.text for delta in deltas] == [""] * 5 + [full.text]


def test_a_stop_string_waits_for_min_tokens(llm):
    only_q = {"allowed_token_ids": [llm.get_tokenizer().convert_tokens_to_ids("Q")]}
    assert complete(llm, "a", greedy(9, stop="Q", min_tokens=3, **only_q)).text == "QQQ"


def test_a_limit_inside_a_character_leaves_valid_text(llm):
    ids = llm.get_tokenizer().encode("a😀", add_special_tokens=False)
    options = {
        "logit_bias": {t: 1000 - 100 * i for i, t in enumerate(ids)},
        "repetition_penalty": 9.0,
    }
    for count in range(1, len(ids) + 1):
        plain, deltas = (
            complete(llm, "x", greedy(count, **options)),
            stream(llm, "x", count, **options),
        )
        assert plain.token_ids == ids[:count]
        assert (
            plain.text == "".join(d.text for d in deltas) == ("a😀" if count == len(ids) else "a")
        )


def test_special_and_stop_tokens_show_only_when_asked(llm):
    q = llm.get_tokenizer().convert_tokens_to_ids("Q")

    def text(token, **options):
        return complete(llm, "a", greedy(2, allowed_token_ids=[token], **options)).text

    assert (text(EOS), text(EOS, skip_special_tokens=False)) == ("", "</s></s>")
    assert text(q, stop_token_ids=[q]) == text(q, detokenize=False) == ""
    assert text(q, stop_token_ids=[q], include_stop_str_in_output=True) == "Q"


def test_chat_and_raw_text_each_get_exactly_one_bos(llm):
    (chatted,), (raw,) = llm.chat(HELLO, greedy(1)), llm.generate("hello", greedy(1))
    assert chatted.prompt == "<s>[user] hello\n[assistant] "
    assert [ids.count(BOS) for ids in (chatted.prompt_token_ids, raw.prompt_token_ids)] == [1, 1]
    assert (len(chatted.outputs[0].token_ids), chatted.outputs[0].finish_reason) == (1, "length")
    assert chatted.metrics.last_token_ts >= chatted.metrics.scheduled_ts > 0


def test_a_chat_with_no_limit_fills_the_context(llm):
    (output,) = llm.chat(HELLO, greedy(None))
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == 256
    assert output.outputs[0].finish_reason == "length"


def test_chat_takes_batches_parts_and_template_options(llm, tmp_path):
    def prompts(messages, **options):
        return [output.prompt for output in llm.chat(messages, greedy(1), **options)]

    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}], "name": None}]
    assert prompts([HELLO, parts]) == prompts(HELLO) * 2
    assert prompts(HELLO, add_generation_prompt=False, continue_final_message=True) == [
        "<s>[user] hello"
    ]
    (template := tmp_path / "t.jinja").write_text("{{ mood }} {{ tools[0].name }}", "utf-8-sig")
    options = {"chat_template_kwargs": {"mood": "calm"}, "tools": [{"name": "add"}]}
    assert prompts(HELLO, chat_template=str(template), **options) == ["calm add"]


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "must not be empty"),
        ("hello", {}, "must be a list"),
        ([{"content": "no role"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (HELLO, {"chat_template": "missing.jinja"}, "existing file"),
        (HELLO, {"chat_template": "{{ raise_exception('never') }}"}, "never"),
        (HELLO, {"lora_request": object()}, "lora_request"),
    ],
)
def test_a_bad_chat_is_refused(llm, messages, options, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(messages, **options)


def test_without_a_tokenizer_ids_go_in_and_out(tiny, llm):
    bare = start(tiny, skip_tokenizer_init=True)
    output = complete(bare, {"prompt_token_ids": [5, 6]}, greedy())
    assert (output.text, output.token_ids) == ("", complete(llm, [5, 6], greedy()).token_ids)
    for prompt, params in [
        ("text", greedy()),
        ([5], greedy(stop="x")),
        ([5], greedy(bad_words=["x"])),
    ]:
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            complete(bare, prompt, params)


def test_a_run_of_skipped_tokens_does_not_pile_up_in_the_detokenizer(llm, monkeypatch):
    stepped = []
    stream = SimpleNamespace(step=lambda _, token: stepped.append(token))
    monkeypatch.setattr("vllm_rocm.text.detokenizer.DecodeStream", lambda **_: stream)
    output = complete(llm, "a", greedy(20, allowed_token_ids=[EOS]))
    assert (output.token_ids, output.text, stepped) == ([EOS] * 20, "", [])
