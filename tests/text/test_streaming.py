import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.support.tiny_models import byte_level_tokenizer
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.completion import Completion
from vllm_rocm.text.detokenizer import Detokenizer
from vllm_rocm.text.output_style import OutputStyle
from vllm_rocm.text.stop_strings import StopScanner, StopStrings


def byte_fallback_tokenizer():
    """Like Llama 2's and Mistral's: it strips a leading space, and spells rare text in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


either_kind = pytest.mark.parametrize(
    "tokenizer",
    [byte_level_tokenizer(), byte_fallback_tokenizer()],
    ids=["byte-level", "byte-fallback"],
)
texts = st.text("ab \n😀é漢“", max_size=12)


def special(tokenizer):
    return set(tokenizer.get_added_tokens_decoder())


def detokenize(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, special(tokenizer))
    return "".join(map(detokenizer.step, tokens)) + detokenizer.flush()


@either_kind
@given(prompt=texts.filter(len), output=texts, cut=st.integers(0, 40))
def test_output_continues_its_prompt_and_a_cut_drops_only_half_a_character(
    tokenizer, prompt, output, cut
):
    head, whole = tokenizer.encode(prompt).ids, tokenizer.encode(prompt + output).ids
    if whole[: len(head)] == head:  # else one token spans both
        assert detokenize(tokenizer, head, whole[len(head) :]) == output
        kept = whole[: len(head) + cut]
        while "\ufffd" in tokenizer.decode(kept):
            kept.pop()
        assert prompt + detokenize(tokenizer, head, whole[len(head) :][:cut]) == tokenizer.decode(
            kept
        )


@either_kind
@given(prompt=st.lists(st.integers(0, 400), min_size=1), junk=st.lists(st.integers(0, 400)))
def test_any_tokens_decode_and_stray_bytes_do_not_spoil_later_text(tokenizer, prompt, junk):
    tail = tokenizer.encode(" a b", add_special_tokens=False).ids
    assert detokenize(tokenizer, prompt, junk + tail).endswith("a b")


@either_kind
@given(
    prompt=texts,
    output=texts,
    junk=st.lists(st.integers(0, 400), max_size=3),
    cut=st.integers(0, 9),
)
def test_an_output_that_comes_whole_reads_as_if_streamed(tokenizer, prompt, output, junk, cut):
    every = tokenizer.encode(prompt + output).ids
    head, tokens = every[:cut], every[cut:] + junk
    whole = Detokenizer(tokenizer, head, special(tokenizer)).whole(tokens)
    assert whole == detokenize(tokenizer, head, tokens)


@either_kind
@pytest.mark.parametrize("ending", ["length", "stop", "error"])
@pytest.mark.parametrize("per_step", [1, 3])
def test_text_shown_only_at_the_end_is_the_streamed_text(tokenizer, ending, per_step):
    rng, wrapped = random.Random(0), SimpleNamespace(backend_tokenizer=tokenizer)
    for length in range(1, 51):
        every = tokenizer.encode("".join(rng.choices("ab \n😀é漢", k=80))).ids
        every[rng.randrange(50)] = rng.randrange(260)  # may be a stray byte
        prompt, tokens = every[:4], every[4 : 4 + length]
        steps = [tokens[at : at + per_step] for at in range(0, length, per_step)]
        steps += [[]] * (ending == "error")  # which brings no token
        expected = detokenize(tokenizer, prompt, tokens[:-1] if ending == "stop" else tokens)
        for kind in RequestOutputKind:
            style = OutputStyle(SamplingParams(output_kind=kind), wrapped, None)
            style.skipped = special(tokenizer)
            completion, text = Completion(0, prompt, style), ""
            for step in steps[:-1]:
                completion.extend(step, None, None, None)
                text += completion.report().text if style.is_delta else ""
            completion.extend(steps[-1], None, ending, None)
            assert (text + completion.report().text, completion.token_ids) == (expected, tokens)


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1),
    st.booleans(),
)
def test_stop_strings_are_found_however_the_text_is_cut(pieces, stops, include):
    scanner, shown, fed = StopScanner(StopStrings(stops), include), "", ""
    for piece in pieces:
        safe, stop = scanner.feed(piece)
        shown, fed = shown + safe, fed + piece
        ends = [fed.index(s) + len(s) for s in stops if s in fed]
        if ends:
            assert fed[: min(ends)] == shown + ("" if include else stop)
            return
        assert stop is None
        assert len(shown) == min(
            at for at in range(len(fed) + 1) if any(s.startswith(fed[at:]) for s in stops)
        )
    assert shown + scanner.flush() == fed


@given(
    st.text("ab", max_size=8),
    st.text("ab", max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1),
)
def test_a_stop_string_that_ends_too_early_is_passed_over(early, late, stops):
    scanner, text = StopScanner(StopStrings(stops), include_stop=True), early + late
    first, none = scanner.feed(early, may_stop=False)
    second, stop = scanner.feed(late)
    ends = [at for at in range(len(early) + 1, len(text) + 1) if text[:at].endswith(tuple(stops))]
    assert (none, stop is not None) == (None, bool(ends))
    assert first + second + scanner.flush() == text[: min(ends, default=None)]
