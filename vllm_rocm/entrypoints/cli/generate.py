"""Complete prompts."""

import argparse
import json
import sys

from vllm_rocm.entrypoints.cli import shared_flags
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.text_files import read_lines

_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument("-p", "--prompt", action="append", default=[], help="May be repeated.")
    parser.add_argument(
        "-i", "--input-file", help="A prompt on each line. With no prompts, standard input is read."
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON line for each prompt.")
    shared_flags.add_profile_flag(parser)
    shared_flags.add_sampling_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.model and args.model_tag:  # with --model, the first word is a prompt
        args.prompts, args.model_tag = [args.model_tag, *args.prompts], None
    engine_args, options = shared_flags.engine_args(args), shared_flags.sampling_options(args)
    prompts = args.prompts + args.prompt
    if args.input_file or not (prompts or sys.stdin.isatty()):
        prompts += read_lines(args.input_file or "-")
    if not prompts:
        raise ValueError("There are no prompts. Give them as arguments, or with --input-file.")
    llm = LLM.from_engine_args(engine_args)
    params = shared_flags.sampling_params(llm, options, _MAX_TOKENS)
    with shared_flags.profiled(llm, args.profile):
        outputs = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
    for output in outputs:
        answer = output.outputs[0]
        if args.json:
            fields = ("text", "token_ids", "finish_reason", "stop_reason")
            print(json.dumps({"prompt": output.prompt} | {f: getattr(answer, f) for f in fields}))
        else:
            print(f"{output.prompt}{answer.text}", end="\n" if output is outputs[-1] else "\n\n")
    return int(any(output.outputs[0].finish_reason == "error" for output in outputs))
