"""From options to a config and its workers. Importing this imports torch and transformers."""

from collections.abc import Callable
from dataclasses import replace

from vllm_rocm import checks, envs, logger
from vllm_rocm.config import EngineConfig, scheduler_config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import EngineArgs, with_absolute_paths
from vllm_rocm.executor.external_launch import LaunchedExecutor, claim_local_gpu
from vllm_rocm.executor.in_process import InProcessExecutor
from vllm_rocm.executor.interface import Executor
from vllm_rocm.executor.local_launch import LocalLaunch
from vllm_rocm.executor.multi_rank import MultiRankExecutor
from vllm_rocm.executor.ranks import Launch, Ranks
from vllm_rocm.executor.ray_launch import RayLaunch
from vllm_rocm.loading.hf_config import load_model_config
from vllm_rocm.loading.survey import cache_layout, survey
from vllm_rocm.models.registry import family_of
from vllm_rocm.platforms import cpu
from vllm_rocm.platforms.detect import detect_device
from vllm_rocm.text.syntaxes import REASONING_PARSERS
from vllm_rocm.weights.identity import model_digest as model_digest
from vllm_rocm.weights.repository import pinned
from vllm_rocm.worker.footprint import Footprint, with_default_steps
from vllm_rocm.worker.handle import ModelInfo as ModelInfo

_VOCABULARY_PADDING = 512  # sizes of one family may differ by that


def resolve_config(
    args: EngineArgs,
    device: DeviceSpec | None = None,
    footprint_of: Callable[[EngineConfig], Footprint] = Footprint.of,
) -> EngineConfig:
    """For the device that is here, unless another is given."""
    env = envs.read()
    if args.reasoning_parser is not None:
        checks.one_of("reasoning_parser", args.reasoning_parser, REASONING_PARSERS)
    if args.disable_cascade_attn:
        env = replace(env, shared_prefix=False)
    if args.disable_custom_all_reduce:
        env = replace(env, custom_all_reduce=False)
    logger.configure(env.logging_level)
    device = device or detect_device(env)
    args = pinned(args)
    model = load_model_config(args, device, env)
    limits = scheduler_config(args, env, device, model)
    config = EngineConfig(args, env, device, model, limits)
    return with_default_steps(replace(config, draft=_draft_config(config)), footprint_of)


def _draft_config(target: EngineConfig) -> EngineConfig | None:
    """Every rank holds all of it: a small model would spend its time in collectives."""
    if (speculation := target.scheduler.speculation) is None or speculation.model is None:
        return None
    shared = ("download_dir", "hf_token", "load_format", "kv_cache_dtype", "enforce_eager")
    args = EngineArgs(
        speculation.model,
        revision=speculation.revision,
        trust_remote_code=target.args.trust_remote_code,
        dtype=target.model.shape.dtype,
        max_model_len=target.model.max_model_len,
        language_model_only=True,
        runner="generate",
        # Drafts change no answer, so forcing transformers on them would only slow them down.
        model_impl="vllm" if target.args.model_impl == "vllm" else "auto",
        **{name: getattr(target.args, name) for name in shared},
    )
    args = with_absolute_paths(args)
    try:  # past its trained length it only guesses worse
        env = replace(target.env, allow_long_max_model_len=True)
        args = pinned(args)
        model = load_model_config(args, target.device, env)
    except ValueError as error:
        raise ValueError(f"The draft model: {error}") from None
    ours, theirs = target.model.shape.vocab_size, model.shape.vocab_size
    if abs(ours - theirs) > _VOCABULARY_PADDING:
        raise ValueError(
            f"The draft model needs the same tokenizer, but it has {theirs} tokens, not {ours}"
        )
    limits = replace(target.scheduler, speculation=None)
    return EngineConfig(args, target.env, target.device, model, limits)


def _runs_here(args: EngineArgs) -> bool:
    elsewhere = args.distributed_executor_backend == "ray" or args.device_ids is not None
    return args.is_one_of_several_engines or (args.tensor_parallel_size == 1 and not elsewhere)


def first_config(args: EngineArgs) -> EngineConfig:
    """If the workers run here, the final one. If not, it has no device yet."""
    if args.distributed_executor_backend == "external_launcher":
        claim_local_gpu()
    return resolve_config(args) if _runs_here(args) else config_without_a_device(args)


def config_without_a_device(args: EngineArgs) -> EngineConfig:
    """Refuses a bad model or an impossible split, before any process is started for it."""
    config = resolve_config(args, cpu.describe(interprets_triton=False))
    survey(config)
    return config


def transferred_block_bytes(config: EngineConfig) -> int:
    """Refuses a model whose KV cannot be handed to another server."""
    return cache_layout(config, survey(config)).transferred_block_bytes()


def _announce_fallbacks(config: EngineConfig) -> None:
    for model in (each.model for each in (config, config.draft) if each and each.model.is_fallback):
        how = "eagerly and so much slower" if family_of(model).WAITS_FOR_DEVICE else "and so slower"
        logger.logger.info("%s runs through transformers' own code, %s", model.architecture, how)


def start_workers(first: EngineConfig) -> tuple[EngineConfig, Executor]:
    args, env = first.args, first.env
    _announce_fallbacks(first)
    if args.is_one_of_several_engines:
        return first, LaunchedExecutor(first)
    if _runs_here(args):
        return first, InProcessExecutor(first)
    size, backend = args.tensor_parallel_size, args.distributed_executor_backend
    launch: Launch = (
        RayLaunch(size, env) if backend == "ray" else LocalLaunch(args.device_ids or range(size))
    )
    ranks = Ranks(launch, env)
    try:
        config = resolve_config(args, ranks.join())  # this host may have no GPU
        return config, MultiRankExecutor.start(ranks, config)
    except BaseException:
        ranks.close()
        raise
