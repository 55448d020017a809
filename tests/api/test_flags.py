"""vLLM's spellings of flags, and what its recipes ask of the options."""

import contextlib
import copy
import io
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import start
from vllm_rocm import EngineArgs, envs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.engine_args import with_absolute_paths
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.cli.main import build_parser, main
from vllm_rocm.entrypoints.cli.parsing import flags_of
from vllm_rocm.logger import warn_once

PARSER = build_parser()
SETTINGS = """\
model: from/file
port: 9000
max_model_len: 4k
revision: 0123
enable-prefix-caching: false
enforce-eager: true
allow-credentials: false
seed:
served-model-name: [a, 3.10]
allowed-origins: []
allowed-methods: [GET]
speculative-config: {method: ngram, num_speculative_tokens: 3}
"""


def parse(line):
    return PARSER.parse_args(shlex.split(line))


def served(flags):
    return service_flags.read(parse(f"serve m {flags}"))


def refusal(words):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    return status, said.getvalue().splitlines()


@pytest.fixture(autouse=True)
def _fresh_warnings():
    warn_once.cache_clear()


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        *((f"serve m {flag}", "optimization_level", 3) for flag in ("-O3", "-O 3", "-O=3")),
        ("serve -q fp8 m", "quantization", "fp8"),
        ("chat m -q fp8", "quick", "fp8"),
        ("serve m -tp=2", "tensor_parallel_size", 2),
        ("serve m --tensor_parallel 2", "tensor_parallel_size", 2),
        ("serve m --max-model-len -1", "max_model_len", -1),
        ("serve m --no-enable-prefix", "enable_prefix_caching", False),
        ("serve m --cudagraph-capture-sizes 1 2", "cudagraph_capture_sizes", [1, 2]),
        ("serve m --allowed-media-domains a.b c", "allowed_media_domains", ["a.b", "c"]),
        ("serve m -cc.a_b.c=True -cc.d 2k", "compilation_config", {"a_b": {"c": True}, "d": 2000}),
        ("serve m -cc.ops+ a,b -cc.ops+=-c", "compilation_config", {"ops": ["a", "b", "-c"]}),
        ("""serve m -cc '{"a": 1}' -cc.b 0.5""", "compilation_config", {"a": 1, "b": 0.5}),
        ("serve m --served-model-name=v1.5", "served_model_name", ["v1.5"]),
        ("bench serve --num-prompt 3", "num_prompts", 3),
        ("generate m a --seed 1 '- b' '-c d' -- --e", "prompts", ["a", "- b", "-c d", "--e"]),
        ("generate m -pa --prompt=-b", "prompt", ["a", "-b"]),
    ],
)
def test_a_spelling(line, name, value):
    assert getattr(parse(line), name) == value


@pytest.mark.parametrize("command", ["serve", "generate", "doctor", "bench latency"])
def test_every_spelling_of_a_switch_sets_it_the_right_way(command):
    parser = PARSER
    for word in command.split():
        parser = parser._subparsers._group_actions[0].choices[word]
    parser = copy.deepcopy(parser)
    parser.set_defaults(checks=None)  # some switches are refused, but only once they are parsed
    switches = {n: a.dest for n, a in flags_of(parser).items() if a.nargs == 0 and a.dest != "help"}
    assert {"-ep", "-dph", "-dpe"} <= switches.keys()
    found = {name: getattr(parser.parse_args([name]), dest) for name, dest in switches.items()}
    assert found == {name: not name.startswith("--no-") for name in switches}


KEYS = st.text("abc_-", min_size=1, max_size=3)
LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.lists(st.integers())
TREES = st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=6)


@given(st.dictionaries(KEYS, TREES, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_dotted_keys_in_any_order_make_the_same_json(tree, rng):
    def leaves(path, node):
        if not isinstance(node, dict):
            return [f"{path}={json.dumps(node)}"]
        return [word for key, each in node.items() for word in leaves(f"{path}.{key}", each)]

    rng.shuffle(words := leaves("--hf_overrides", tree))
    assert PARSER.parse_args(["serve", *words, "m"]).hf_overrides == tree


PIECES = ["-", "--", "-O", "-cc", "-tp", "--seed", "--api-key", "--enforce-eager", "--no", "-sc"]
PIECES += ["--max-model-len", ".", "=", "+", "1", "k", "inf", "{", "{}", "a", " ", "--dtype"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=6))
def test_any_words_get_a_short_refusal_and_no_traceback(words):
    status, lines = refusal(["serve", "--bad", *words])
    assert status == 2
    assert "unknown flag --bad" in "".join(lines)
    assert len(lines) <= len(words) + 2


def test_all_bad_flags_are_named_at_once():
    flags = (
        "--max-model-length 8 --usp=secret --dtype int3 --port x --enable-mm-embeds -pp 2 --max 1"
    )
    flags += " --gpu-memory-utilization 2 --uds a -sc.method eagle3 --tokenizer.a b --seed"
    status, (head, *lines) = refusal(["serve", "m", *flags.split()])
    assert (status, head) == (2, "vllm-rocm: error: 12 problems:")
    expected = ["Did you mean --max-model-len?", "--usp", "int3", "--port", "enable_mm_embeds"]
    expected += ["pipeline_parallel_size", "--max could be", "gpu_memory_utilization", "uds"]
    expected += ["eagle3", "--tokenizer.a", "--seed needs a value"]
    assert [sum(each in line for line in lines) for each in expected] == [1] * len(lines)
    assert "secret" not in "".join(lines)
    assert "".join(lines).count("Did you mean") == 1


@pytest.mark.parametrize("key", ["-hush", "--hush", "-qhush", "-nhush", "--seed.hush."])
@pytest.mark.parametrize(
    "line",
    [
        "serve m --api-key",
        "serve m --api_key a",
        "serve m --api-key=hush",
        "bench serve --api",
        "chat m --hf-token",
    ],
)
def test_a_key_that_begins_with_a_dash_is_refused_and_not_shown(line, key):
    status, (said,) = refusal([*line.split(), key])
    assert status == 2
    assert "=VALUE" in said
    assert "hush" not in said


@pytest.mark.parametrize(
    "line",
    [
        "serve m '--api-key hush'",
        "serve m --port '--hf-token hush'",
        "serve m --api-key=a hush",
        "serve m --api-key= hush",
        "serve m --api-key -- -hush",
        "serve m --hf_token = hush",
        "serve m \u2014api-key hush",
        "--api-key hush serve m",
        "--hf-token=hush serve m",
        "bench --api-key hush serve",
    ],
)
def test_a_key_in_the_wrong_place_is_refused_and_not_shown(line):
    status, said = refusal(shlex.split(line))
    assert status == 2
    assert "hush" not in "".join(said)


def test_a_stray_argument_is_named_if_no_key_is_given():
    assert refusal(["serve", "m", "n"]) == (2, ["vllm-rocm: error: unexpected argument n"])


def test_a_misspelt_flag_after_a_key_still_draws_a_suggestion():
    _, (said,) = refusal(["serve", "m", "--api-key", "a", "--max-model-length=8"])
    assert "Did you mean --max-model-len?" in said


def test_a_key_may_begin_with_a_dash_after_an_equals_sign_or_in_a_file(tmp_path):
    (file := tmp_path / "a.yaml").write_text("api-key: [a, -b, --seed]")
    assert parse(f"serve m --config {file}").api_key == ["a", "-b", "--seed"]
    assert parse("serve m --api-key=-b").api_key == ["-b"]
    args = parse("serve m --api-key a -O3 --api-key a -qfp8 --api-key a --tensor_par=2")
    assert (args.optimization_level, args.quantization, args.tensor_parallel_size) == (3, "fp8", 2)


def test_a_flags_opposite_is_never_suggested():
    assert "Did you mean" not in refusal(["serve", "m", "--no-enable-auto-tool-choice"])[1][0]


def test_a_missing_flag_hides_no_other_problem():
    status, (_, missing, refused) = refusal(["run-batch", "m", "-i", "a", "--enable-mm-embeds"])
    assert status == 2
    assert "--output-file" in missing
    assert "enable_mm_embeds" in refused


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (file := tmp_path / "a.yaml").write_text(SETTINGS, encoding, newline="\r\n")
    flags = "--model from/file --port 9000 --max-model-len 4k --revision 0123 --enforce-eager"
    flags += " --no-enable-prefix-caching --served-model-name a 3.10 --allowed-origins []"
    flags += " --allowed-methods '[\"GET\"]'"
    flags += " -sc.method ngram -sc.num_speculative_tokens 3"
    assert vars(parse(f"serve --config {file}")) | {"config": None} == vars(parse(f"serve {flags}"))
    args = parse(f"serve --port 1 --config={file} mine --no-enforce-eager")
    engine, options = service_flags.read(args)
    assert (args.port, engine.model, engine.enforce_eager) == (1, "mine", False)
    assert options.model_names == ("a", "3.10")


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        (None, ["No such file"]),
        ("port: 1\napi-key: [secret\n", ["line 3: not valid YAML"]),
        *((f"api-key: {sign}secret", ["line 1: not valid YAML"]) for sign in "*!"),
        *((f"api-key: {value}", ["needs a value"]) for value in ("", "#secret", "[]")),
        ("- port", ["must hold flags"]),
        ("prot: 1\nenforce-eager: maybe\nhost: [a]\ndtype: x", ["--port?", "maybe", "host", "'x'"]),
        ("config: other.yaml", ["cannot be a key"]),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, messages):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    status, lines = refusal(["serve", "m", "--config", str(tmp_path / "a.yaml")])
    assert status == 2
    assert [each for each in [*messages, "a.yaml"] if each not in "".join(lines)] == []
    assert "secret" not in "".join(lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--default-chat-template-kwargs.tokenize true", "cannot set tokenize"),
        ("--default-chat-template-kwargs [1]", "must be a JSON object"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--structured-outputs-config.reasoning_parser none", "reasoning_parser must be one of"),
        ("--limit-mm-per-prompt.image -1", "at least 0"),
        ("--limit-mm-per-prompt.images 1", "Did you mean image?"),
        ("--limit-mm-per-prompt.image.num_frames 1", "count, width, height"),
    ],
)
def test_a_bad_part_of_an_option_is_refused(flags, message):
    status, (line,) = refusal(["serve", "m", *flags.split()])
    assert status == 1
    assert message in line


@pytest.mark.parametrize(
    ("value", "token"), [("true", True), ("false", None), ("'true'", "true"), ("hf_a", "hf_a")]
)
def test_hf_token_true_means_the_saved_token(tmp_path, value, token):
    (file := tmp_path / "a.yaml").write_text(f"hf-token: {value}")
    assert served(f"--config {file}")[0].hf_token == token
    assert served("--hf-token --seed 1")[0].hf_token is True


def test_a_keyword_is_not_taken_for_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("vllm", "ngram", "own"):
        (tmp_path / name).mkdir()
    for given_as, expected in (("vllm", "vllm"), ("./vllm", str(tmp_path / "vllm"))):
        args = with_absolute_paths(EngineArgs("own", generation_config=given_as))
        assert (args.model, args.generation_config) == (str(tmp_path / "own"), expected)
    for given_as, expected in (("ngram", "ngram"), ("own", str(tmp_path / "own"))):
        drafts = {"model": given_as, "num_speculative_tokens": 2}
        args = with_absolute_paths(EngineArgs("own", speculative_config=drafts))
        assert args.speculative_config["model"] == expected


def test_flags_reach_the_service():
    flags = "--default-chat-template-kwargs.enable_thinking False --tool-call-parser hermes"
    engine, options = served(f"{flags} --structured-outputs-config.reasoning_parser qwen3")
    assert options.default_chat_template_kwargs == {"enable_thinking": False}
    assert options.tool_parser == "hermes"
    assert options.reasoning_parser == engine.reasoning_parser == "qwen3"
    assert served("--enable-auto-tool-choice")[1].tool_parser is None
    limits = {"image": {"count": 2, "width": 512}, "video": 0}
    engine, _ = served(
        f"--limit-mm-per-prompt '{json.dumps(limits)}' --tokenizer-mode deepseek_v32"
    )
    assert (engine.limit_mm_per_prompt, engine.tokenizer_mode) == (limits, "deepseek_v32")


@pytest.mark.parametrize(
    "option",
    [
        {"moe_backend": "aiter"},
        {"load_format": "fastsafetensors"},
        {"load_format": "mistral"},
        {"tokenizer_mode": "mistral"},
        {"config_format": "mistral"},
        {"structured_outputs_config": {"backend": "xgrammar"}},
    ],
)
def test_an_option_that_we_do_otherwise_warns_once_and_the_model_loads(tiny, option, caplog):
    start(tiny, **option)
    assert sum("backend" in line or next(iter(option)) in line for line in caplog.messages) == 1


def test_a_16_bit_cache_is_the_one_asked_for_or_refused(tiny):
    shape = resolve_config(
        EngineArgs(tiny, dtype="bfloat16", kv_cache_dtype="bfloat16")
    ).model.shape
    assert (shape.dtype, shape.cache_format) == ("bfloat16", None)
    with pytest.raises(ValueError, match="computes in float16"):
        resolve_config(EngineArgs(tiny, dtype="half", kv_cache_dtype="bfloat16"))


def test_variables_without_effect_take_one_line_and_draw_no_suggestion(caplog):
    unread = ["VLLM_HOST", "VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_AITER_TRITON_GEMM", "VLLM_USE_V1"]
    services = ["VLLM_PORT", "VLLM_ROCM_SERVICE_HOST", "VLLM_ROCM_PORT_8000_TCP_ADDR"]
    environ = dict.fromkeys([*unread, *services, "VLLM_ROCM_GRAPHS"], "1")
    for _ in range(2):
        envs.read(environ)
        envs.warn_of_unread(environ)
    assert caplog.messages == [f"These variables have no effect in vllm_rocm: {', '.join(unread)}."]
