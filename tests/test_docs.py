"""The docs name everything that is public, and nothing that does not exist."""

import argparse
import functools
import importlib
import re
import shlex
import textwrap
from dataclasses import fields
from types import SimpleNamespace

import pytest

import vllm_rocm
from scripts.write_options_page import pages
from tests.support import docs
from tests.support.engines import PROMPT, greedy, load_oracle, oracle_tokens, start, tokens_of
from tests.support.native import CHECKOUT
from tests.support.tiny_models import write_model
from vllm_rocm import LLM, AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams, envs, outputs
from vllm_rocm.entrypoints.cli.main import build_parser
from vllm_rocm.entrypoints.cli.shared_flags import SHORT_FLAGS
from vllm_rocm.entrypoints.server.app import build_app
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms.rocm import CARDS
from vllm_rocm.sampling_params import BeamSearchParams, StructuredOutputsParams

SWEEPS = sorted(path.stem for path in (CHECKOUT / "benchmarks/kernels").glob("benchmark_*.py"))
# Where a command's flags stand, unless that is its own section of cli.md.
SECTIONS = {
    "": ["cli.md#command-line"],
    "chat": ["cli.md#chat", "cli.md#generate"],
    "serve": [
        "server.md#flags",
        "differences.md#server",
        "differences.md#options-without-effect-or-refused",
    ],
    "run-batch": ["batch.md#batch-files", "server.md#flags"],
    "bench": [],
    "bench throughput": ["cli.md#bench-throughput-and-bench-latency"],
    "bench latency": ["cli.md#bench-throughput-and-bench-latency"],
    "bench serve": ["bench-serve.md"],
}
UNLISTED_FLAGS = {"-h", "--help"}
COMMON_FLAGS = {"--config", *SHORT_FLAGS}
OTHER_PROGRAMS = (
    "amd-ttm ",
    "curl ",
    "docker ",
    "kubectl ",
    "lm_eval ",
    "pip ",
    "pipx ",
    "pytest ",
    "python -m pytest ",
    "ray ",
    "sudo ",
    "vllm-router ",
)
every_page = pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)


def flags_of(parser):
    return set(parser._option_string_actions)


def with_subcommands(parser, name=""):
    found = {name: parser}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                found |= with_subcommands(child, f"{name} {word}".strip())
    return found


COMMANDS = with_subcommands(build_parser())


@pytest.fixture(scope="module")
def sweeps():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
        return {name: importlib.import_module(name).build_parser() for name in SWEEPS}


@functools.cache
def project_paths():
    folders = (".ci", "benchmarks", "csrc", "docs", "examples", "scripts", "tests", "vllm_rocm")
    inner = (path for folder in folders for path in (CHECKOUT / folder).rglob("*"))
    return [path for path in (*CHECKOUT.iterdir(), *inner) if "__pycache__" not in path.parts]


@functools.cache
def source_words():
    kinds = (".py", ".h", ".cu", ".sh", ".sbatch", ".rocm")
    texts = (path.read_text() for path in project_paths() if path.suffix in kinds)
    return {word for text in texts for word in re.findall(r"\w+", text)}


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text() == text, "run scripts/write_options_page.py"


def test_the_api_page_names_every_public_name():
    classes = (LLM, LLMEngine, AsyncLLMEngine)
    methods = {name for cls in classes for name in vars(cls) if not name.startswith("_")}
    records = (
        *(BeamSearchParams, StructuredOutputsParams, outputs.BeamSearchSequence),
        *(outputs.RequestOutput, outputs.CompletionOutput, outputs.RequestMetrics),
    )
    names = {*vllm_rocm.__all__, *methods, *(each.name for cls in records for each in fields(cls))}
    assert names - docs.words(docs.read("api.md")) == set()


def test_the_table_of_sampling_params_has_exactly_its_fields():
    listed = docs.words(docs.first_column(docs.read("api.md#samplingparams")))
    assert listed == {field.name for field in fields(SamplingParams)}


def test_the_table_of_routes_has_exactly_the_servers():
    routes = build_app(SimpleNamespace(engine=None)).routes
    listed = re.findall(r"/[^`]+", docs.first_column(docs.read("server.md#routes")))
    assert set(listed) == {route.path.replace("{name:path}", "NAME") for route in routes}


def test_every_metric_is_named(llm):
    names = {each.name.removeprefix("vllm:") for each in llm.get_metrics()}
    assert names - docs.words(docs.read("api.md#metrics")) == set()


def test_every_family_and_target_is_listed():
    assert set(FAMILIES) - docs.words(docs.read("models.md#models")) == set()
    image = re.search(r'TARGETS="(.*)"', (CHECKOUT / "Dockerfile.rocm").read_text())[1]
    table = docs.first_column(docs.read("kernels.md#targets"))
    assert set(re.findall(r"gfx\w+", table)) == set(image.split(";")) == set(CARDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_of_a_command_is_in_its_section(command):
    own, generated = flags_of(COMMANDS[command]), EngineArgs.add_cli_args(argparse.ArgumentParser())
    if own >= flags_of(generated):
        own -= flags_of(generated)
    own -= {flag for flag in own if flag.replace("--no-", "--") in own - {flag}}
    text = docs.read(*SECTIONS.get(command, [f"cli.md#{command}"]))
    common = COMMON_FLAGS & docs.flags(docs.snippets(docs.read(*SECTIONS[""])))
    assert own - UNLISTED_FLAGS - common - docs.flags(docs.snippets(text)) == set()


@pytest.mark.parametrize("script", SWEEPS)
def test_every_flag_of_a_sweep_is_named(sweeps, script):
    place = "parallel.md#the-custom-all-reduce" if "all_reduce" in script else "kernels.md#sweeps"
    lines = docs.read(place).splitlines(keepends=True)
    text = "".join(each for each in lines if script in each or not each.startswith("| `benchmark_"))
    assert flags_of(sweeps[script]) - UNLISTED_FLAGS - docs.flags(docs.snippets(text)) == set()


@every_page
def test_every_flag_that_a_page_names_exists(page, sweeps):
    patterns = ("benchmarks/*.py", "benchmarks/*/__main__.py", "examples/*.py")
    scripts = [path for pattern in patterns for path in CHECKOUT.glob(pattern)]
    known = {flag for path in scripts for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}
    known = known.union(*map(flags_of, [*COMMANDS.values(), *sweeps.values()]))
    ours = (each for each in docs.snippets(page.read_text()) if not each.startswith(OTHER_PROGRAMS))
    assert docs.flags(ours) - known - {"-m", "--no-", "-inf", "-O3"} == set()


@every_page
def test_no_shell_block_escapes_these_tests_under_another_name(page):
    assert not re.findall(r"```(?:console|bash|shell)\b", page.read_text())


@every_page
def test_every_command_on_a_page_parses(page, sweeps):
    parsers = {f"benchmarks/kernels/{name}.py": parser for name, parser in sweeps.items()}
    parsers["vllm-rocm"] = COMMANDS[""]
    for line in docs.commands(page.read_text()):
        words = shlex.split(line, comments=True)
        for program in parsers.keys() & words:
            _, left = parsers[program].parse_known_args(words[words.index(program) + 1 :])
            assert not docs.flags(left), line  # a prompt may follow the flags


@every_page
def test_every_variable_that_a_page_names_exists(page):
    names = {name for name in docs.words(page.read_text()) if re.fullmatch(r"[A-Z]+_\w+", name)}
    assert {name for name in names if name.startswith("VLLM_")} - set(envs.NAMES) == set()
    ours = {name for name in names if not name.startswith(("ANTHROPIC_", "CLAUDE_"))}
    assert ours - source_words() - {"MODEL_FOLDER", "ENABLE_TOOL_SEARCH"} == set()


def test_every_name_on_the_pages_for_developers_is_in_the_code():
    spans = docs.snippets(docs.read("architecture.md", "extending.md"))
    names = (each.split(".") for each in spans if re.fullmatch(r"\w[\w.]*(?<!\.py)", each))
    assert {part for parts in names for part in parts} - source_words() == set()


@every_page
def test_every_path_that_a_page_names_exists(page):
    """It may be given from any folder, as `worker/graphs.py` is."""
    text = " ".join(docs.snippets(page.read_text()))
    named = re.findall(r"(?<![^ (])[\w.][\w./-]*(?:\w\.(?:py|h|cu|sh|md|sbatch)|/)(?![^ )])", text)
    paths = [f"{path}/" if path.is_dir() else str(path) for path in project_paths()]
    missing = {name for name in named if not any(path.endswith(f"/{name}") for path in paths)}
    made_by_commands = {".hip/", ".image-triton/", "report.md", "report-DATE-TIME/"}
    assert missing <= made_by_commands


@every_page
def test_every_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", docs.prose(page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in docs.sections(target), link


def test_the_readme_links_every_page():
    readme, *others = docs.PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []


def test_the_example_of_a_new_family_matches_transformers(tmp_path, monkeypatch):
    (code,) = docs.blocks(docs.read("extending.md#adding-a-model-family"), "python")
    exec(textwrap.dedent(code), defined := {})
    monkeypatch.setitem(FAMILIES, "SeedOssForCausalLM", defined["SeedOss"])
    model = write_model(tmp_path, "seed_oss")
    expected = oracle_tokens(load_oracle(model), PROMPT, 8)
    assert tokens_of(start(model), [PROMPT], greedy(8)) == [expected]
