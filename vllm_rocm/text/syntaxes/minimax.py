"""<invoke name="name"><parameter name="key">value</parameter></invoke>"""

from vllm_rocm.text.syntaxes.tagged import Tagged


class MiniMax(Tagged):
    OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
    NAME_TAGS, END = ('<invoke name="', '">'), "</invoke>"
    KEY_TAGS, VALUE_TAGS = ('<parameter name="', '">'), ("", "</parameter>")
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE)
