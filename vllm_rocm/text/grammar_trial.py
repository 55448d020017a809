"""Builds matchers, and first tries a large grammar in a process that has limits.

llguidance's own limits act only between operations, and one operation can take gigabytes. Where
memory runs out, it aborts the process.
"""

import os
import random
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.connection import wait
from typing import Any

from vllm_rocm.distributed.channel import Channel
from vllm_rocm.executor import child
from vllm_rocm.text import grammar_source
from vllm_rocm.text.reply_form import ReplyForm

MAX_BYTES = 200 * 2**20
# Of a processor, so that other work plays no part.
SECONDS_TO_COMPILE, SECONDS_FOR_A_LARGE_SCHEMA, SECONDS_A_TOKEN = 1.2, 6.0, 0.4
# llguidance recurses along a grammar's rules. What needs more than the most fails its trial.
_MIN_STACK_BYTES, _STACK_BYTES_A_CHARACTER, _MAX_STACK_BYTES = 2**24, 2**11, 2**27
_STACK_SIZE_LOCK = threading.Lock()
_MAX_ALTERNATIVES = 2**15  # that the parser may follow at once
_WALK_BYTES, _WALK_SECONDS = 2048, 0.1
_POLL_SECONDS = 0.02
# A thread that checks a request sets this, so that a trial ends when the request is aborted.
is_wanted: ContextVar[Callable[[], bool]] = ContextVar("is_wanted", default=lambda: True)


def build_matcher(vocabulary: Any, source: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    def build() -> Any:
        limits = LLParserLimits(
            max_items_in_row=_MAX_ALTERNATIVES,
            step_max_items=4 * _MAX_ALTERNATIVES,
            verbose_errors=False,
        )
        matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        return matcher

    return _with_stack(_stack_for(source), build)


def tried_source(
    description: str, form: ReplyForm, specials: Mapping[str, int], seconds_to_compile: float
) -> str:
    process, channel = child.spawn_connected(__name__)
    channel.send(description, form, specials, seconds_to_compile)
    while not wait([channel.fileno()], _POLL_SECONDS):
        if not is_wanted.get()():
            process.kill()
    answer = channel.receive()
    child.reap([process])
    if answer is None:
        raise ValueError(
            f"it is too complex. A grammar may take {MAX_BYTES >> 20} MiB, "
            f"{seconds_to_compile:g} s to compile "
            f"and {SECONDS_A_TOKEN:g} s for a token"
        )
    if isinstance(answer[0], Exception):
        raise answer[0]
    return str(answer[0])


def main(descriptor: int) -> None:
    from llguidance import LLTokenizer

    channel = Channel(descriptor)
    description, form, specials, seconds_to_compile = next(channel.messages())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # an abort is an answer here, not news for the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES + _stack_for(description),) * 2)
    signal.setitimer(signal.ITIMER_PROF, seconds_to_compile)  # its signal ends the process
    try:
        grammar_source.regex_characters(description)
        in_bytes = grammar_source.source(description, ReplyForm(calls=form.calls), {})
    except (ValueError, TypeError, RecursionError) as error:
        return channel.send(error)
    _walk(build_matcher(LLTokenizer("byte"), in_bytes))
    channel.send(grammar_source.source(description, form, specials))


def _walk(matcher: Any) -> None:
    """The costly part may lie some way into the text."""
    rng, until = random.Random(0), time.process_time() + _WALK_SECONDS
    for _ in range(_WALK_BYTES):
        signal.setitimer(signal.ITIMER_PROF, SECONDS_A_TOKEN)
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if not allowed or time.process_time() > until:
            break
        matcher.consume_token(rng.choice(allowed))
    signal.setitimer(signal.ITIMER_PROF, 0)


def _stack_for(text: str) -> int:
    size = _MIN_STACK_BYTES + _STACK_BYTES_A_CHARACTER * len(text)
    return min(size, _MAX_STACK_BYTES) // 2**16 * 2**16


def _with_stack(size: int, work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(size)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
