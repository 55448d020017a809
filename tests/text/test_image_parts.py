import copy
from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_models import byte_level_tokenizer
from vllm_rocm.text import chat
from vllm_rocm.text.messages import text_of

TOKENIZER = transformers.TokenizersBackend(tokenizer_object=byte_level_tokenizer())
MARKS = SimpleNamespace(placeholder="<mark>", check_count=lambda count: None)
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
STRINGS = "{{ m.content or '' }}"


def template(content):
    return "{% for m in messages %}" + content + CALLS + ";{% endfor %}"


def with_parts(part):
    loop = "{% for p in m.content or [] %}" + part + "{% endfor %}"
    return "{% if m.content is string %}{{ m.content }}{% else %}" + loop + "{% endif %}"


SEEING = with_parts("{{ '<own>' if p.type == 'image' else p.text }}")
BLIND = with_parts("({{ p.text }})")
ONLY_FOR_USERS = "{% if m.role == 'user' %}" + SEEING + "{% else %}" + BLIND + "{% endif %}"


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def calling(*ids):
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(call, *parts):
    return {"role": "tool", "tool_call_id": call, "content": list(parts)}


def render(content, *messages):
    before = copy.deepcopy(messages)
    rendered = chat.render(TOKENIZER, messages, template(content), {}, MARKS)
    assert messages == before
    return rendered


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (SEEING, "a<own>;{};<own>;"),
        (ONLY_FOR_USERS, "a<own>;{};(<mark>);"),
        (BLIND, "(a)(<mark>);{};(<mark>);"),
        (STRINGS, "a\n<mark>;{};<mark>;"),
    ],
)
def test_an_image_is_marked_by_the_template_or_else_for_it(content, text):
    messages = (user("a", image("u")), calling("1"), result("1", image("v")))
    assert render(content, *messages) == (text, ["u", "v"])


@given(
    st.sampled_from([SEEING, ONLY_FOR_USERS, BLIND, STRINGS]),
    st.permutations("ABC"),
    st.lists(st.integers(0, 2), min_size=3, max_size=3),
)
def test_images_keep_the_order_of_their_marks_when_results_are_sorted(content, order, counts):
    results = (
        result(name, {"type": "text", "text": name}, *[image(name)] * count)
        for name, count in zip(order, counts, strict=True)
    )
    text, images = render(content, user("q"), calling(*"ABC"), *results)
    pieces = text.split(";")
    assert images == [n for each in pieces for n in "ABC" if n in each for _ in each.split("<")[1:]]
    assert len(images) == sum(counts)


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ({"type": "image_url", "image_url": "u"}, "u"),
        ({"type": "input_image", "image_url": "u", "detail": "auto"}, "u"),
        ({"type": "image_pil", "image_pil": b"object"}, b"object"),
        ({"type": "image", "image": b"object", "text": None}, b"object"),
        ({"type": "image", "url": "u"}, "u"),
        ({"type": "image", "path": "/a b.png"}, "file:///a%20b.png"),
        ({"type": "image", "base64": "AA"}, "data:;base64,AA"),
    ],
)
def test_every_spelling_of_an_image(part, source):
    assert render(SEEING, user(part), calling("1"), result("1", part)).images == [source] * 2
    assert text_of(user("a", part)) == "a"


def test_a_part_needs_no_type_and_a_tools_record_is_no_image():
    record = {"type": "image", "url": "u", "title": "A cat"}
    text, images = render(SEEING, user({"image_url": "v"}), calling("1"), result("1", record))
    assert ("A cat" in text, images) == (True, ["v"])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        *(
            (user({"type": kind, kind: {}}), f"got '{kind}'")
            for kind in ("video_url", "video", "input_audio", "audio_url", "file", "image_embeds")
        ),
        (user({"video_url": "u"}), "got 'video_url'"),
        (user({"text": "a", "image": "u"}), "got 'text and image'"),
        (user({"type": "image"}), "needs the field image or url"),
        (user(image(5)), "must be a string"),
        (user(image("u")) | {"role": "system"}, "Only a user's"),
        (user(image("u")) | {"role": "assistant"}, "Only a user's"),
        (result("1", {"rows": 3}, image("u")), "content part"),
        (result("1") | {"content": image("u")}, "must be a list"),
    ],
)
def test_what_cannot_be_shown_is_refused(message, words):
    with pytest.raises(ValueError, match=words):
        render(SEEING, message)
