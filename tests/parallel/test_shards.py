"""What each rank holds, found without processes."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support.tiny_models import edit_json, write_model
from vllm_rocm import EngineArgs, envs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.executor import ray_cluster
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.loading.survey import survey
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms import cpu, detect, rocm, visibility
from vllm_rocm.platforms.visibility import CUDA, HIP, ROCR
from vllm_rocm.weights import tensor_files

HIDDEN, INNER, LAYERS, VOCABULARY = 8192, 28672, 80, 128256


@pytest.fixture
def llama_70b(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "70b")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    edit_json(folder / "config.json", num_hidden_layers=LAYERS, **sizes, **heads)
    return folder


def context_of(config, rank, device):
    return layer_context(
        config, Group(rank, config.args.tensor_parallel_size), torch.device(device)
    )


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_the_shapes_and_memory_of_llama_70b(llama_70b, size, fp8, monkeypatch):
    monkeypatch.setenv("VLLM_FP8_PADDING", "0")
    options = {"dtype": "bfloat16", "quantization": "fp8" if fp8 else None}
    args = EngineArgs(llama_70b, tensor_parallel_size=size, **options)
    config = resolve_config(args, rocm.for_arch("gfx942"))
    ctx, needs = context_of(config, size - 1, "meta"), survey(config)
    FAMILIES[config.model.architecture](ctx, config.model.hf_config, False)
    shapes = {
        "self_attn.q_proj": (HIDDEN // size, HIDDEN),
        "self_attn.k_proj": (1024 // size, HIDDEN),
        "self_attn.v_proj": (1024 // size, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN // size),
        "mlp.gate_proj": (INNER // size, HIDDEN),
        "mlp.up_proj": (INNER // size, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER // size),
    }
    for name, shape in shapes.items():
        assert tuple(ctx.weights.targets[f"model.layers.79.{name}.weight"].view().shape) == shape
    matrices = LAYERS * sum(rows * columns for rows, columns in shapes.values())
    others = 2 * VOCABULARY * HIDDEN // size + (2 * LAYERS + 1) * HIDDEN
    least = matrices * (1 if fp8 else 2) + 2 * others
    assert least <= needs.weight_bytes < 1.001 * least  # scales, and the vocabulary's padding
    assert sum(each.need.bytes_per_token for each in needs.caches) == LAYERS * 2 * 1024 * 2 // size


@pytest.mark.parametrize(
    ("flags", "size"),
    [("gfx942", 1), ("gfx90a", 4), ("gfx90a --quantization=fp8", 2), ("gfx1100", 8)],
)
def test_the_doctor_names_the_fewest_cards(llama_70b, flags, size, capsys):
    main(["doctor", str(llama_70b), "--json", "--arch", *flags.split()])
    assert json.loads(capsys.readouterr().out)["fit"]["smallest_tensor_parallel_size"] == size


def test_a_rank_touches_only_its_part_of_the_file(tmp_path, monkeypatch):
    """Pages of a mapped file count once they are touched. A split of columns touches them all."""
    model = write_model(tmp_path, num_attention_heads=8, vocab_size=2**17)
    monkeypatch.setattr(tensor_files, "_REMAP_ELEMENTS", 2**40)

    def touched(size):
        args = EngineArgs(model, tensor_parallel_size=size)
        config = resolve_config(args, cpu.describe(interprets_triton=False))
        checkpoint = open_checkpoint(config)
        load_model(config.model, checkpoint, context_of(config, size - 1, "cpu"))
        maps = Path("/proc/self/smaps").read_text()
        return sum(map(int, re.findall(rf"{model}/model.safetensors\n(?s:.*?)Rss: +(\d+)", maps)))

    quarter = touched(4)
    assert 0 < quarter < 0.4 * (model / "model.safetensors").stat().st_size / 1024


def test_ray_is_imported_only_once_it_can_read_the_list_of_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {ROCR: "4,6"})
    monkeypatch.setattr(envs, "visibility", lambda: dict(os.environ))
    monkeypatch.setattr(ray_cluster, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError):
        ray_cluster.connect()
    assert os.environ == {ROCR: "4,6", HIP: "0,1"}


@pytest.mark.parametrize(("hip", "left"), [("7.1", {HIP: "2"}), (None, {HIP: "2", CUDA: "2,3"})])
def test_a_replica_on_rocm_keeps_only_the_list_that_ray_narrowed(hip, left, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.delenv(ROCR, raising=False)
    monkeypatch.setenv(HIP, "2")
    monkeypatch.setenv(CUDA, "2,3")
    detect.keep_gpus_from_ray()
    assert envs.visibility() == left


def test_a_rank_that_ray_gave_no_gpu_takes_none(monkeypatch):
    monkeypatch.setattr(detect, "gpu_count", lambda _: 8)
    with pytest.raises(ValueError, match="--num-gpus"):
        detect.claim_device(envs.read(), visibility.NO_GPU, 1)


@pytest.mark.parametrize(
    ("given", "for_ray", "ray_id", "ordinal"),
    [
        ({}, {}, "5", 5),
        ({ROCR: "4,6"}, {HIP: "0,1", CUDA: None}, "1", 1),
        ({CUDA: "4,6"}, {HIP: "4,6", CUDA: None}, "6", 1),
        ({ROCR: "2,3,7", HIP: "2,1"}, {HIP: "2,1", CUDA: None}, "2", 0),
    ],
)
def test_ray_sees_the_gpus_that_rocm_leaves(given, for_ray, ray_id, ordinal):
    assert visibility.for_ray(given) == for_ray
    seen = {name: value for name, value in (given | for_ray).items() if value}
    assert not visibility.conflicts(seen)
    assert visibility.ordinal_of(ray_id, seen) == ordinal
