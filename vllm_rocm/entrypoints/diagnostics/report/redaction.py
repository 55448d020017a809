"""Takes secrets out of a report. Logs may quote options, variables and URLs."""

import re
from typing import Any

from vllm_rocm import envs

HIDDEN = "[hidden]"
_NAME = re.compile(r"(?i)(^|_)(token|key|apikey|secret|password|passwd)$|_secret_")
_OUR_WORDS = ("status", "workload", "chosen")  # a password may happen to be one of these
_SHORTEST = 6  # a variable like USE_TOKEN=1 is a switch
_SHAPES = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|(?i:(?<=signature=)|(?<=[?&]token=))[^&\s]+"
)


def redacted(report: dict[str, Any]) -> dict[str, Any]:
    """A copy. Secrets are known by the names that they were given under, or by their shape."""
    known = _secrets(envs.with_defaults({})) | _secrets(report["options"])
    longest_first = sorted(known, key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                k: v if k in _OUR_WORDS else HIDDEN if _is_secret(k, v) else clean(v)
                for k, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [clean(each) for each in value]
        if not isinstance(value, str):
            return value
        for secret in longest_first:
            value = value.replace(secret, HIDDEN)
        return _SHAPES.sub(HIDDEN, value)

    return {key: clean(value) for key, value in report.items()}


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_NAME.search(name))


def _secrets(values: dict[str, Any]) -> set[str]:
    found = {v for k, v in values.items() if _is_secret(k, v) and len(v) >= _SHORTEST}
    return found.union(*(_secrets(v) for v in values.values() if isinstance(v, dict)))
