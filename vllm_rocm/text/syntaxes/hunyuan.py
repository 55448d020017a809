"""GLM's tags, within a section. Later checkpoints have a suffix in every tag."""

from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.syntaxes.tagged import Tagged

SUFFIX = ":opensource"


def _tags(name: str) -> tuple[str, str]:
    return f"<{name}>", f"</{name}>"


class HyV3(Tagged):
    OPEN, CLOSE = _tags("tool_calls")
    NAME_TAGS, END = ("<tool_call>", "<tool_sep>"), "</tool_call>"
    KEY_TAGS, VALUE_TAGS = _tags("arg_key"), _tags("arg_value")
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE, *NAME_TAGS, END, *KEY_TAGS, *VALUE_TAGS)


class SuffixedHyV3(HyV3):
    OPEN, CLOSE = _tags(f"tool_calls{SUFFIX}")
    NAME_TAGS, END = (f"<tool_call{SUFFIX}>", f"<tool_sep{SUFFIX}>"), f"</tool_call{SUFFIX}>"
    KEY_TAGS, VALUE_TAGS = _tags(f"arg_key{SUFFIX}"), _tags(f"arg_value{SUFFIX}")
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE, *NAME_TAGS, END, *KEY_TAGS, *VALUE_TAGS)


SUFFIXED_THOUGHT = ThoughtTags(*_tags(f"think{SUFFIX}"), _tags(f"think{SUFFIX}"))
