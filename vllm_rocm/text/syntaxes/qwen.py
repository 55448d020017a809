"""<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.syntaxes.tagged import Tagged


class QwenXml(Tagged):
    OPEN, CLOSE, ONE_EACH = "<tool_call>", "</tool_call>", True
    NAME_TAGS, END = ("<function=", ">"), "</function>"
    KEY_TAGS, VALUE_TAGS = ("<parameter=", ">"), ("", "</parameter>")
    FORGETS_CLOSERS = ("\n<parameter=", f"\n{END}\n{CLOSE}")
    PADDING, WRITES_PYTHON_WORDS = "\n", True
    STARTS = OPENERS = (OPEN, NAME_TAGS[0])  # Qwen3-Coder often leaves the first out
    MARKERS = (OPEN, CLOSE)


class SeedOss(QwenXml):
    OPEN, CLOSE = "<seed:tool_call>", "</seed:tool_call>"
    FORGETS_CLOSERS = ("\n<parameter=", f"\n{QwenXml.END}\n{CLOSE}")
    STARTS = OPENERS = (OPEN, QwenXml.NAME_TAGS[0])
    MARKERS = (OPEN, CLOSE)


SEED_THOUGHT = ThoughtTags("<seed:think>", "</seed:think>", ("<seed:think>", "</seed:think>"))
