"""What bounds the work on long prompts and long replies."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_models import byte_level_tokenizer
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList, pieces_of
from vllm_rocm.text import encoding
from vllm_rocm.text.encoding import encode_each_within, encode_within

TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer())


@pytest.mark.parametrize(("characters", "most_read"), [(500_000, 2**16), (2_600_000, 0)])
def test_a_prompt_far_beyond_the_context_is_refused_before_most_of_it_is_read(
    characters, most_read, monkeypatch
):
    read, encode = [], encoding.encode
    monkeypatch.setattr(
        encoding, "encode", lambda _, text, **how: read.append(text) or encode(_, text, **how)
    )
    with pytest.raises(ValueError, match="maximum context length is 32768 tokens"):
        encode_within(TOKENIZER, "~" * characters, 32768, add_special_tokens=True)
    assert sum(map(len, read)) <= most_read


def test_a_prompt_of_long_tokens_that_just_fits_gets_the_ids_of_the_whole():
    text = " request" * 20_000
    ids = TOKENIZER.encode(text)
    assert len(text) > 4 * len(ids)  # so it is counted in slices
    assert encode_within(TOKENIZER, text, len(ids), add_special_tokens=True) == ids


class _Shouting(transformers.PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode(text.upper(), **options)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("kind", [transformers.PreTrainedTokenizerFast, _Shouting])
def test_texts_in_batches_get_the_ids_that_each_gets_alone(kind, special, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 12)
    tokenizer = kind(tokenizer_object=TOKENIZER.backend_tokenizer)
    texts = ["a request that fills a batch", "", " the", "\u65e5\u672c", "<s>the fox", "end"]
    alone = [tokenizer.encode(text, add_special_tokens=special) for text in texts]
    assert list(encode_each_within(tokenizer, texts, 64, add_special_tokens=special)) == alone


@given(st.integers(0, 600), st.integers(0, 600), st.text())
def test_long_lists_join_to_the_same_json(first, second, text):
    whole = LongList.of(range(first)) + LongList.of([text] * second)
    found = json.loads("".join(pieces_of({"again": whole, text: [whole, 1]})))
    assert found[text] == [[*range(first), *[text] * second], 1]


def test_the_choices_that_repeat_a_long_list_share_its_text():
    shared = LongList.of(range(10_000))
    pieces = pieces_of([shared + LongList.of([at]) for at in range(100)])
    assert sum({id(piece): len(piece) for piece in pieces}.values()) < 60_000
