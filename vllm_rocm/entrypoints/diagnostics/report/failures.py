"""What a failed process's log says."""

import re

_TAIL_LINES, _EARLIER_ERRORS, _LINE_LENGTH = 20, 4, 600
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*")
# Both engines' words for a max_model_len that the KV cache cannot hold. Our warning goes on with
# a comma, and our refusal with a colon.
_CONTEXT = re.compile(r"fewer than max_model_len \(\d+\):|KV cache is needed|stored in KV cache")
_MEMORY = re.compile(r"(?i)out of memory|can't allocate memory")


def context_is_too_long(log: str) -> bool:
    return bool(_CONTEXT.search(log))


def ran_out_of_memory(log: str) -> bool:
    return bool(_MEMORY.search(log))


def excerpt(log: str) -> str:
    """The tail. vLLM's root cause is in another process's traceback, far above: that too."""
    lines = [line.rstrip() for line in _COLOURS.sub("", log).splitlines() if line.strip()]
    above, tail = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    errors = dict.fromkeys(found[0] for line in above if (found := _ERROR.search(line)))
    earlier = list(errors)[-_EARLIER_ERRORS:]
    return "\n".join(map(_cut, [*earlier, "...", *tail] if earlier else tail))


def _cut(line: str) -> str:
    """Between words, since half a secret would no longer be recognised as one."""
    return line if len(line) <= _LINE_LENGTH else line[:_LINE_LENGTH].rpartition(" ")[0] + " ..."
