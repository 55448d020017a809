import copy
from dataclasses import dataclass

import pydantic
import pytest
import transformers

from tests.support.tiny_models import byte_level_tokenizer
from vllm_rocm.text import chat
from vllm_rocm.text.messages import MAX_PARTS, text_of
from vllm_rocm.text.template_traits import TemplateTraits, traits_of


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def with_calls(arguments):
    call = "{% set f = m.tool_calls[0].function %}{{ f.name }}(" + arguments + ")"
    return each("{% if 'tool_calls' in m %}" + call + "{% else %}{{ m.content }}{% endif %};")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments):
    return said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


LEGACY_CALL = said("assistant", None, function_call={"name": "f", "arguments": '{"a":1}'})
HI, YES = said("user", "hi"), said("assistant", "yes")
ANY_ROLE = each("{{ m.role }}:{{ m.content }};")
THREE_ROLES = each(
    "{% if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}:{{ m.content }};{% endif %}"
)
FOUR_ROLES = THREE_ROLES.replace("'system'", "'system', 'developer'")
ONE_SYSTEM = each(
    "{% if m.role != 'system' or loop.first %}{{ m.role }}:{{ m.content }};{% endif %}"
)
LOOP = "{% for p in m.content %}<{{ p.text }}>{% endfor %}"
ONLY_PARTS = each(LOOP)
EITHER = each("{% if m.content is string %}{{ m.content }}{% else %}" + LOOP + "{% endif %}")
USER_PARTS = each("{% if m.role == 'user' %}" + LOOP + "{% else %}{{ m.content + ';' }}{% endif %}")
ONLY_STRINGS = each("{% if m.content is string %}{{ m.content }}{% endif %};")
AS_JSON = with_calls("{{ f.arguments | tojson }}")
AS_TEXT = with_calls("{{ '' + f.arguments }}")
AS_PAIRS = with_calls("{% for k, v in f.arguments | items %}{{ k }}={{ v }}{% endfor %}")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.TokenizersBackend(tokenizer_object=byte_level_tokenizer())


@pytest.fixture
def render(tokenizer):
    def render(template, *messages, **options):
        before = copy.deepcopy(messages)
        prompt = chat.render(tokenizer, messages, template, options).text
        assert messages == before
        return prompt

    return render


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (FOUR_ROLES, [said("developer", "rules"), HI]),
        (ANY_ROLE, [said("system", "a"), said("system", "b"), HI, YES, said("system", "c")]),
        (ANY_ROLE, [HI, said("critic", "no")]),
        (ONLY_PARTS, [said("system", parts("a")), said("user", parts("b", "c"))]),
        (EITHER, [HI, said("assistant", parts("b", "c"))]),
        (USER_PARTS, [said("system", "a"), said("user", parts("b", "c"))]),
        (AS_TEXT, [HI, calling('{"a":1}')]),
        (AS_TEXT, [HI, calling('{"a": "cu')]),
        (AS_JSON, [HI, calling('{"a": "cu')]),
        (AS_JSON, [HI, calling({"a": 1})]),
        (each("{{ m.content | tojson }}"), [said("tool", ["a", "b"]), said("tool", [])]),
        (each("{{ m.content | tojson }}"), [HI, said("tool", [{"type": "file", "name": "a"}])]),
        (each("{{ m.content.q }}"), [said("user", {"q": "a"}), said("tool", {"q": 1})]),
        (each("{{ m.content | upper }};"), [said("system", "a"), HI, YES, said("system", "b"), HI]),
        (each("{{ m.function_call or m.content }}"), [HI, LEGACY_CALL]),
        (each("{{ m.content | tojson }}"), [HI, said("tool", {"a": 1}), said("tool", [{"b": 2}])]),
        (
            each("{{ 'content' in m }}{{ m.tool_calls }}"),
            [{"role": "assistant", "tool_calls": [{}]}],
        ),
    ],
)
def test_the_prompt_is_that_of_transformers(tokenizer, render, template, messages):
    expected = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert render(template, *messages) == expected


@pytest.mark.parametrize("template", [THREE_ROLES, ANY_ROLE, ONE_SYSTEM])
def test_a_developer_is_the_system_unless_the_template_names_that_role(render, template):
    assert render(template, said("developer", "rules"), HI) == "system:rules;user:hi;"


def test_instructions_stay_in_place_or_else_join_the_first(render):
    messages = [said("system", "a"), HI, YES, said("developer", parts("b"))]
    assert render(THREE_ROLES, *messages) == "system:a;user:hi;assistant:yes;system:b;"
    assert render(ONE_SYSTEM, *messages) == "system:a\n\nb;user:hi;assistant:yes;"
    assert render(ONE_SYSTEM, messages[0], said("system", "b"), HI) == "system:a\n\nb;user:hi;"


@pytest.mark.parametrize("role", ["tool", "User"])
def test_a_message_that_the_template_would_leave_out_is_refused(render, role):
    with pytest.raises(ValueError, match=f"leave out .* '{role}'"):
        render(THREE_ROLES, HI, said(role, "i"))


def test_a_role_that_shows_only_with_an_option_is_not_refused(render):
    template = each("{% if m.role == 'user' or notes %}{{ m.content }};{% endif %}")
    assert render(template, HI, said("note", "a"), notes=True) == "hi;a;"


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        (ONLY_PARTS, HI, "<hi>"),
        (ONLY_PARTS, said("user", ["a", {"type": "input_text", "text": "b"}]), "<a><b>"),
        (ONLY_STRINGS, said("user", parts("a", "b")), "a\nb;"),
        (ANY_ROLE, said("user", parts("a", "b")), "user:a\nb;"),
        (USER_PARTS, said("system", parts("a", "b")), "a\nb;"),
        (each("{{ m.content[0].text }}"), said("user", parts("a", "b")), "a\nb"),
        (ONLY_STRINGS, said("tool", {"é": 1}), '{"é": 1};'),
        (ONLY_STRINGS, said("tool", ["a", "b"]), "a\nb;"),
        (ONLY_STRINGS, said("tool", []), "[];"),
        (
            each("{% if m.content is mapping %}{{ m.content }}{% else %}" + LOOP + "{% endif %}"),
            said("tool", [{"a": 1}]),
            '<[{"a": 1}]>',
        ),
        (ONLY_STRINGS, said("assistant", None, refusal="no"), "no;"),
        (ONLY_STRINGS, said("assistant", [{"type": "refusal", "refusal": "no"}]), "no;"),
        (EITHER, said("assistant", [{"type": "thinking", "thinking": "a"}, *parts("b")]), "a\nb"),
        (
            each("{{ m.content }}{{ m.reasoning_content }}"),
            said("assistant", "a", reasoning="b"),
            "ab",
        ),
    ],
)
def test_content_takes_a_form_that_the_template_shows(render, template, message, expected):
    assert render(template, message) == expected


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        (AS_JSON, said("assistant", "yes", tool_calls=[]), "yes;"),
        (AS_JSON, calling('{"a":1}'), 'f({"a": 1});'),
        (AS_JSON, LEGACY_CALL, 'f({"a": 1});'),
        (AS_JSON, calling(""), "f({});"),
        (AS_TEXT, calling(None), "f({});"),
        (AS_PAIRS, calling('{"a":1}'), "f(a=1);"),
        (AS_PAIRS, calling('{"a": "cu'), 'f(arguments={"a": "cu);'),
        (AS_PAIRS, calling("[1]"), "f(arguments=[1]);"),
        (each("{{ m.content + ';' }}"), calling("{}"), ";"),
    ],
)
def test_calls_in_the_history_are_accepted(render, template, message, expected):
    assert render(template, message) == expected


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([LEGACY_CALL], "leave out .* function_call"),
        ([said("user", {"q": "a"})], "content must be a string or a list"),
        ([said("tool", [{"type": "file", "file": {}}])], "type of a content part"),
        ([said("user", [""]), said("user", [""] * MAX_PARTS)], "at most 100,000 content parts"),
    ],
)
def test_content_that_cannot_be_shown_is_refused(render, messages, error):
    with pytest.raises(ValueError, match=error):
        render(ONLY_STRINGS, *messages)


def test_messages_may_be_objects(render):
    class Reply(pydantic.BaseModel):
        role: str
        content: str
        tool_calls: list | None = None

    @dataclass
    class Question:
        role: str
        content: str

    assert render(ANY_ROLE, Question(**HI), Reply(**YES)) == "user:hi;assistant:yes;"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "|"),
        ({"reasoning_effort": "none"}, "False|none"),
        ({"reasoning_effort": "low"}, "True|low"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "True|none"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "False|high"),
    ],
)
def test_the_effort_switches_thinking_unless_that_is_given(render, options, expected):
    assert render("{{ enable_thinking }}|{{ reasoning_effort }}", HI, **options) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_no_part_of_a_template(render, tmp_path, encoding):
    (path := tmp_path / "t.jinja").write_text(ANY_ROLE, encoding=encoding)
    assert (
        render(chat.read_template(str(path)), HI) == render("\ufeff" + ANY_ROLE, HI) == "user:hi;"
    )


def test_the_template_for_tools_is_the_one_that_is_examined(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", {"default": ANY_ROLE, "tool_use": ONLY_PARTS})
    prompts = [chat.render(tokenizer, [HI], None, {"tools": tools}).text for tools in (None, [{}])]
    assert prompts == ["user:hi;", "<hi>"]


def test_a_final_message_in_parts_is_continued(render):
    final = said("assistant", parts("a", "b"))
    assert render(ONLY_PARTS, HI, final, continue_final_message=True) == "<hi><a><b"
    assert [text_of(each) for each in (final, YES, calling("{}"))] == ["a\nb", "yes", ""]


def test_tools_that_the_template_cannot_show_are_told(render, monkeypatch):
    monkeypatch.setattr(chat, "warn_once", (warnings := []).append)
    render(AS_JSON + "{{ tools }}", HI, calling("{}"), tools=[{}])
    assert not warnings
    render(ANY_ROLE, HI, calling("{}"), tools=[{}])
    assert [warning.split(",")[0].split()[-1] for warning in warnings] == ["tools", "tool_calls"]


def test_a_template_is_examined_once_whatever_roles_come(render, monkeypatch):
    traits_of.cache_clear()
    render(ANY_ROLE, HI, said("other", "a"))
    monkeypatch.delattr(TemplateTraits, "_prompt")
    prompt = render(ANY_ROLE, HI, *(said(f"role{index}", "a") for index in range(100)))
    assert prompt.count(":a;") == 100


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (ONE_SYSTEM, "system:a;user:hi\nb;assistant:yes;user:b\nhi;"),
        (ANY_ROLE, "system:a;user:hi;system:b;assistant:yes;system:b;user:hi;"),
    ],
)
def test_an_agents_later_instructions_leave_the_start_of_the_prompt_alone(
    render, template, expected
):
    later = said("system", "b", stays_in_place=True)
    assert render(template, said("system", "a"), HI, later, YES, later, HI) == expected
