"""Write docs/options.md, and the last table of docs/differences.md, from the tables in the code.

A test checks that both are current.
"""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from vllm_rocm import kv_transfer_config, option_checks, speculation
from vllm_rocm.engine.request_builder import LACKING_REQUEST_OPTIONS
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli import serve
from vllm_rocm.envs import Env
from vllm_rocm.options import OTHER_VLLM_OPTIONS
from vllm_rocm.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

DOCS = Path(__file__).resolve().parent.parent / "docs"
TABLE_HEAD = "| In | No effect | Refused |\n|---|---|---|\n"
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

[differences.md](differences.md#options-without-effect-or-refused) lists vLLM's other options.

## Environment variables

They are read when an engine starts, and a bad value is an error. Each optimized path has a flag.
If you leave a flag unset, the engine chooses. 1 turns the path on wherever it can run. 0 turns it
off, and another kernel or the torch reference runs instead.

| Flag | Path |
|---|---|
{flags}

| Variable | Default | Meaning |
|---|---|---|
{variables}
"""


def quoted(values: Iterable[object], separator: str = ", ") -> str:
    return separator.join(f"`{value}`" for value in values)


def options_page() -> str:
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
        flags="\n".join(flags),
        variables="\n".join(variables),
    )


def differences_page() -> str:
    def as_flags(names: Iterable[str]) -> list[str]:
        return ["--" + name.replace("_", "-") for name in names]

    classes = (EngineArgs, SamplingParams, BeamSearchParams, StructuredOutputsParams)
    rows = [
        *((cls.__name__, *OTHER_VLLM_OPTIONS[cls]) for cls in classes),
        ("generate", (), LACKING_REQUEST_OPTIONS),
        ("speculative_config", speculation.IGNORED_KEYS, ()),
        ("kv_transfer_config", kv_transfer_config.IGNORED_KEYS, kv_transfer_config.LACKING_KEYS),
        ("structured_outputs_config", option_checks.IGNORED_KEYS, option_checks.LACKING_KEYS),
        ("serve", as_flags(serve.IGNORED_FLAGS), as_flags(serve.LACKING_FLAGS)),
    ]
    table = (f"| `{name}` | {quoted(idle)} | {quoted(refused)} |\n" for name, idle, refused in rows)
    prose, _ = (DOCS / "differences.md").read_text().split(TABLE_HEAD)
    return prose + TABLE_HEAD + "".join(table)


def pages() -> dict[Path, str]:
    return {DOCS / "options.md": options_page(), DOCS / "differences.md": differences_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
