"""Gathers the doctor's findings as plain data. It goes on past a fault as far as it can."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path
from platform import python_version
from typing import Any

from vllm_rocm import checks, envs
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.diagnostics.doctor_advice import Adviser, fewest_ranks
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.loading.context import dialect_for
from vllm_rocm.loading.loader import open_checkpoint
from vllm_rocm.loading.survey import survey
from vllm_rocm.logger import logger
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.dispatch import Choices, sites_of
from vllm_rocm.platforms import detect, diagnosis
from vllm_rocm.platforms.cards import Card
from vllm_rocm.text.encoding import encode
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.tuning.risks import Risks
from vllm_rocm.tuning.selector import Selector
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.worker.divergence import compare_with_references
from vllm_rocm.worker.footprint import Footprint
from vllm_rocm.worker.memory import GpuMemory
from vllm_rocm.worker.rank_model import selector_for

Report = dict[str, Any]
_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@contextmanager
def stand_in_model() -> Iterator[str]:
    """A folder with the shapes of Llama 3.1 8B, for when no model is named."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA_8B))
        yield folder


def examine(args: EngineArgs, named: bool, card: Card | None, prompt: str | None) -> Report:
    """For the device that is here, unless a `card` is given."""
    report: Report = {
        "format_version": 1,
        "versions": detect.versions()
        | {"transformers": version("transformers"), "python": python_version()},
        "vllm": _installed_vllm(),
        "flags": envs.given(),
        "model": args.model if named else None,
        "simulated": card is not None,
        "card_notes": list(card.notes) if card else [],
        "faults": [] if card else diagnosis.faults(envs.visibility()),
    }
    try:
        config = resolve_config(args, card.device if card else None)
        report |= {"device": asdict(config.device), "dtype": config.model.shape.dtype}
        report |= {"fp8": None, **dialect_for(config).facts()}
        report["cache_dtype"] = config.model.shape.cache_dtype
        report["model_impl"] = "transformers" if config.model.is_fallback else "vllm"
        report |= _defaults(config) if card else kernels(config, search=False)
        if config.device.is_gpu and not card:
            report["faults"] += Risks(config).crashes().values()
        if named and config.device.is_gpu:
            report["fit"] = _fit(config, GpuMemory.expected(config.device, present=card is None))
        if prompt is not None:
            report["comparison"] = _compare(config, prompt)
    except (ValueError, OSError, RuntimeError) as error:
        report["faults"].append(str(error))
    report["faults"] += _kernel_faults(report)
    return report


def _installed_vllm() -> Report | None:
    """What `import vllm` would give. A real one is not imported: that is slow, and may crash."""
    if (spec := find_spec("vllm")) is None or spec.origin is None:  # or a mere folder of that name
        return None
    folder = Path(spec.origin).parent
    beside = distributions(name="vllm", path=[str(folder.parent)])
    return {
        "ours": (folder / "_vllm_rocm_paths.py").exists(),
        "version": next((each.version for each in beside), None),
        "path": str(folder),
    }


def kernels(config: EngineConfig, *, search: bool) -> Report:
    config = lenient(config)
    selector = selector_for(config, survey(config, _packed_files(config) if search else None))
    choices = selector.choose(search=search)
    return {
        "kernels": kernel_rows(selector, choices),
        "slow_paths": choices.warnings() if config.device.is_gpu else [],
        "tuning_file": selector.file and str(selector.file.path),
        "native_trouble": selector.native_trouble,
    }


def lenient(config: EngineConfig) -> EngineConfig:
    """A wrong kernel then gets its verdict, and does not end the check."""
    return replace(config, env=replace(config.env, strict_kernels=False))


def kernel_rows(selector: Selector, choices: Choices) -> list[Report]:
    return [
        {
            "site": str(site),
            "chosen": name,
            "verdicts": {kernel: asdict(v) for kernel, v in selector.verdicts_at(site).items()},
        }
        for site, name in choices.by_site.items()
    ]


def dropped(rows: list[Report]) -> Iterator[str]:
    """A launch shape that merely does not fit is no fault."""
    for row in rows:
        for kernel, verdict in row.get("verdicts", {}).items():
            if verdict["status"] != "ok" and not (verdict["status"] == "failed" and "/" in kernel):
                yield f"The {kernel} kernel for {row['site']} is dropped: {verdict['detail']}"


def _packed_files(config: EngineConfig) -> Checkpoint | None:
    """A start goes by their tensors, and finds no verdicts that were made for other kernels."""
    dialect = dialect_for(config)
    if dialect.is_stored and any(isinstance(each, Grouped) for each in dialect.encodings):
        try:
            return open_checkpoint(config)
        except ValueError as error:
            logger.warning("The config has to stand in for the weights. %s", error)
    return None


def _defaults(config: EngineConfig) -> Report:
    sites = sites_of(survey(config).operations, Setup(config.device, config.env))
    rows = [
        {"site": str(site), "chosen": site.default, "rivals": site.rivals[1:]} for site in sites
    ]
    choices = Choices(sites, {site: site.default for site in sites})
    return {"kernels": rows, "slow_paths": choices.warnings()}


def _fit(config: EngineConfig, memory: GpuMemory) -> Report:
    fit = Footprint.of(config).fit(config, memory)
    fits_whole = fit.fits and config.args.tensor_parallel_size == 1
    split = (1, fit) if fits_whole else fewest_ranks(config, memory)
    remedies = [] if fit.fits else Adviser(config, memory).remedies(split)
    return asdict(fit) | {
        "small_steps": config.is_crowded,
        "smallest_tensor_parallel_size": split and split[0],
        "remedies": [asdict(remedy) for remedy in remedies],
    }


def _compare(config: EngineConfig, prompt: str) -> Report:
    if config.args.tensor_parallel_size > 1:
        raise ValueError("--prompt runs the model on one device: leave out --tensor-parallel-size")
    ids = encode(
        load_tokenizer(config.args), checks.text("--prompt", prompt), add_special_tokens=True
    )
    comparison = asdict(compare_with_references(config, ids))
    for difference in filter(None, (comparison["largest"], comparison["first_beyond_tolerance"])):
        if not math.isfinite(difference["error"]):
            difference["error"] = None  # JSON has no infinity
    return comparison


def _kernel_faults(report: Report) -> Iterator[str]:
    if trouble := report.get("native_trouble"):
        yield f"The native kernels are missing: {trouble}"
    yield from dropped(report.get("kernels", []))
    if not report.get("fit", {}).get("fits", True):
        hopeless = " No format, context or split does." * (not report["fit"]["remedies"])
        yield f"The model does not fit this card.{hopeless}"
    if parted := report.get("comparison", {}).get("first_beyond_tolerance"):
        error = "not finite" if parted["error"] is None else f"{parted['error']:.2g}"
        yield (
            f"The fast path first parts from the references in step {parted['step']}, at or after "
            f"{parted['layer']}: {parted['operation']} ({parted['kernel']}), with error {error}."
        )
