"""Chat with a model in the terminal."""

import argparse
import sys
from collections.abc import Iterator

from vllm_rocm.entrypoints.cli import shared_flags
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.chat import read_template, to_prompt

_REQUEST_ID = "chat"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Answer one message and exit.")
    shared_flags.add_sampling_flags(parser)


def run(args: argparse.Namespace) -> int:
    engine_args, options = shared_flags.engine_args(args), shared_flags.sampling_options(args)
    llm, template = LLM.from_engine_args(engine_args), read_template(engine_args.chat_template)
    params = shared_flags.sampling_params(llm, options, max_tokens=None)
    params.output_kind = RequestOutputKind.DELTA
    history = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    status = 0
    for message in _typed_messages() if args.quick is None else [args.quick]:
        turn = [*history, {"role": "user", "content": message}]
        try:
            answer = _stream_answer(llm, turn, template, params)
        except ValueError as error:  # the conversation so far is kept
            print(f"vllm-rocm: error: {error}", file=sys.stderr)
            status = 1
        else:
            history = [*turn, {"role": "assistant", "content": answer}]
    return status


def _typed_messages() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print("Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if interactive else "").strip("\ufeff\r")
        except EOFError:
            return
        if line.strip():
            yield line


def _stream_answer(
    llm: LLM, messages: list[dict[str, str]], template: str | None, params: SamplingParams
) -> str:
    engine, answer = llm.llm_engine, ""
    prompt = to_prompt(llm.get_tokenizer(), messages, template, {"add_generation_prompt": True})
    engine.add_request(_REQUEST_ID, prompt, params)
    try:
        while engine.has_unfinished_requests():
            for completion in (output.outputs[0] for output in engine.step()):
                answer += completion.text
                print(completion.text, end="", flush=True)
                if completion.finish_reason == "error":
                    raise ValueError(completion.stop_reason)
    except KeyboardInterrupt:
        engine.abort_request(_REQUEST_ID)
        if not sys.stdin.isatty():
            raise
    finally:
        print()
    return answer
