"""Write docs/options.md from the tables in the code. A test checks that it is current."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from vllm_rocm.engine_args import IGNORED_OPTIONS, LACKING_OPTIONS, EngineArgs
from vllm_rocm.envs import Env

PAGE = Path(__file__).resolve().parent.parent / "docs/options.md"
TEMPLATE = """\
# Options and environment variables

`scripts/write_options_page.py` writes this page from the code.

## Engine options

Each is a keyword of `LLM` and `EngineArgs`, and a flag: `max_model_len` is `--max-model-len`.
Switches have a `--no-` form. Sizes on the command line take a suffix: `32k` is 32,000 and `32K` is
32,768. `EngineArgs.add_cli_args(parser)` and `EngineArgs.from_cli_args(args)` serve your scripts.

| Option | Default | Meaning |
|---|---|---|
{options}

These only tune vLLM's internals, and are accepted with one warning: {ignored}.

These are refused, unless their value asks for nothing (like `pipeline_parallel_size=1`): {lacking}.
`serve` and `run-batch` do take `--data-parallel-size`.

## Environment variables

They are read when an engine starts, and a bad value is an error. Each optimized path has a flag.
Unset, the engine chooses. 1 forces the path wherever it is eligible. 0 forbids it, and the next
rival or the reference runs.

| Flag | Path |
|---|---|
{flags}

| Variable | Default | Meaning |
|---|---|---|
{variables}
"""


def quoted(values: Iterable[object], separator: str = ", ") -> str:
    return separator.join(f"`{value}`" for value in values)


def page() -> str:
    options, flags, variables = [], [], []
    for option in fields(EngineArgs):
        default = "" if option.default in (None, "") else f"`{option.default}`"
        choices = f" One of {quoted(c)}." if (c := option.metadata["choices"]) else ""
        options.append(f"| `{option.name}` | {default} | {option.metadata['doc']}{choices} |")
    for variable in fields(Env):
        names, doc = quoted(variable.metadata["names"], " or "), variable.metadata["doc"]
        if variable.type == bool | None:
            flags.append(f"| {names} | {doc} |")
        else:
            default = {None: "", False: "`0`"}.get(variable.default, f"`{variable.default}`")
            variables.append(f"| {names} | {default} | {doc} |")
    return TEMPLATE.format(
        options="\n".join(options),
        ignored=quoted(IGNORED_OPTIONS),
        lacking=quoted(LACKING_OPTIONS),
        flags="\n".join(flags),
        variables="\n".join(variables),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
