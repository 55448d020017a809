"""A server of a model with scripted replies, and what the tests of its protocols share."""

from contextlib import ExitStack, contextmanager

from tests.support.scripted_model import write_scripted_model
from tests.support.servers import serving
from vllm_rocm import envs


def called(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


OSLO, ROME = called("weather", '{"city": "Oslo"}'), called("weather", '{"city": "Rome"}')
SCRIPTS = {
    "call": f"<think>I need the weather.</think>Let me look.{OSLO}",
    "answer": "It is sunny in Oslo. STOP Take a hat.",
    "two": f"{OSLO}\n{ROME}That is all of them.",
    "kinds": called("patch", r'{"input": "a\nb"}') + called("team__ask", "{}"),
    "broken": called("weather", '{"city": Oslo}'),
}
CITY = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
CITY["additionalProperties"] = False
LONG_TEXT = "Answer briefly, and with care. " * 8
CONTEXT, QUEUE_LIMIT = 8192, 4
NO_THOUGHT = {"seed": 0, "bad_words": ["<think>"]}  # noise would never close one
ENDLESS = {"ignore_eos": True, "stream": True, "max_tokens": 8000}


@contextmanager
def agent_server(folder, *more):
    write_scripted_model(folder, SCRIPTS, context=CONTEXT)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    flags += ["--served-model-name=tiny", "--api-key=key", "--root-path=/llm"]
    flags += ["--enable-tokenizer-info-endpoint", f"--max-queued-sequences={QUEUE_LIMIT}"]
    settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_TORCH_PROFILER_DIR": str(folder / "traces")}
    with ExitStack() as stack:
        with envs.changed(settings):  # only for its start: other servers begin while it runs
            server = stack.enter_context(serving(folder, folder, *flags, *more))
        yield server
        assert "Traceback" not in server.log.read_text()


def without_ids(value):
    """And without what else differs between two replies to one request."""
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    passing = ("id", "call_id", "signature", "created_at", "usage")
    return {k: without_ids(v) for k, v in value.items() if k not in passing and v is not None}
