"""<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>"""

from vllm_rocm.text.syntaxes.tagged import Tagged


class Glm(Tagged):
    OPEN, CLOSE, ONE_EACH = "<tool_call>", "</tool_call>", True
    NAME_TAGS, END = ("", ""), ""
    KEY_TAGS, VALUE_TAGS = ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE, *KEY_TAGS, *VALUE_TAGS)
