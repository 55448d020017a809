"""A GPU whose memory is the host's leaves the host room to live."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.tiny_models import edit_json
from vllm_rocm import EngineArgs, envs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.entrypoints import ray_data
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.diagnostics import doctor_report
from vllm_rocm.entrypoints.server.fleet.launch import gpu_shares
from vllm_rocm.loading.survey import cache_layout, survey
from vllm_rocm.platforms import detect, host_memory, rocm
from vllm_rocm.worker.memory import GIB, GpuBudget, count_pages, most_pages

HOST, RESERVE, WORKING = 128 * GIB, 8 * GIB, GIB
STRIX_HALO = replace(rocm.CARDS["gfx1151"], memory_bytes=120 * GIB)
# Layers, and GiB of weights: 0.4, 13 and 98.
SMALL, MEDIUM, LARGE = 1, 32, 240


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


class Machine:
    """The driver counts only what this engine takes. The host also counts its other programs."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.others, self.taken = folder, 6 * GIB, 0
        monkeypatch.setattr(host_memory, "read", self.host)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (120 * GIB - self.taken, 120 * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: self.taken)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)

    def host(self):
        return host_memory.HostMemory(HOST, HOST - self.others - self.taken)

    def config(self, layers, device=STRIX_HALO, **options):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
        sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": layers}
        edit_json(self.folder / "config.json", max_position_embeddings=2**20, **sizes)
        return resolve_config(EngineArgs(str(self.folder), dtype="bfloat16", **options), device)

    def start(self, layers, ranks=1, others_grow_by=0, **options):
        """Takes memory in the worker's order. Returns the cache's tokens."""
        needs = survey(config := self.config(layers, **options))
        layout = cache_layout(config, needs)
        budget = GpuBudget(config, needs.weight_bytes, layout, ranks)
        most = most_pages(config, needs.weight_bytes, layout)
        self.taken, self.others = needs.weight_bytes, self.others + others_grow_by

        def step():
            self.taken += WORKING

        measure = partial(budget.left_for_cache, step)
        pages = count_pages(config, layout, measure)
        assert pages <= most
        self.taken += pages * layout.page_bytes
        return layout.tokens_in(pages)


@pytest.fixture
def machine(tiny, tmp_path, monkeypatch):
    return Machine(shutil.copytree(tiny, tmp_path / "model"), monkeypatch)


@pytest.mark.parametrize("layers", [SMALL, MEDIUM])
def test_a_small_model_leaves_the_host_half_of_its_memory(machine, layers):
    assert machine.start(layers) > 2**17
    assert machine.host().available >= HOST / 2


@pytest.mark.parametrize("share", [None, 0.9, 1.0])
@pytest.mark.parametrize(("others", "growth"), [(6, 0), (18, 0), (6, 12)])
def test_a_large_model_takes_what_is_available_less_a_reserve(machine, share, others, growth):
    machine.others = others * GIB
    machine.start(LARGE, others_grow_by=growth * GIB, gpu_memory_utilization=share)
    assert machine.host().available >= RESERVE
    most = min((share or 0.9) * 120 * GIB, HOST - machine.others - RESERVE)
    assert most - GIB < machine.taken <= most


def test_options_get_the_memory_that_they_ask_for(machine):
    machine.start(SMALL, gpu_memory_utilization=0.7)
    assert 83 * GIB < machine.taken <= 84 * GIB
    machine.taken = 0
    assert machine.start(MEDIUM, max_model_len=500_001) == 500_016


def test_what_the_host_cannot_spare_is_refused_before_it_is_taken(machine):
    machine.others = 40 * GIB
    for layers, options in [
        (LARGE, {}),
        (SMALL, {"kv_cache_memory_bytes": 90 * GIB}),
        (SMALL, {"num_gpu_blocks_override": 90 * 2**14}),
    ]:
        with pytest.raises(ValueError, match=r"only 80\.0 GiB can be spared"):
            machine.start(layers, **options)
    assert machine.taken == 0


def test_ranks_of_one_host_split_what_it_can_spare(machine):
    machine.start(SMALL, ranks=4, gpu_memory_utilization=0.9)
    assert 4 * machine.taken <= HOST - machine.others - RESERVE


@pytest.mark.parametrize("share", [None, 0.9])
@pytest.mark.parametrize("at_once", [True, False])
def test_replicas_split_what_the_host_can_spare_whenever_they_load(
    machine, monkeypatch, share, at_once
):
    monkeypatch.setattr(detect, "gpu_count", lambda _: 4)
    spare, taken = machine.host().spare, []
    for changes in gpu_shares(4, 1):
        with envs.changed(changes):
            machine.start(MEDIUM, gpu_memory_utilization=share)
        taken.append(machine.taken)
        machine.others, machine.taken = machine.others + machine.taken * (not at_once), 0
    assert sum(taken) <= spare
    assert len(set(taken)) == 1


@pytest.mark.parametrize(("gpus", "replicas", "parts"), [(1, [], 4), (2, [8], 2), (1, [3], 3)])
def test_replicas_on_ray_split_the_first_reading_of_their_node(
    machine, monkeypatch, gpus, replicas, parts
):
    ray, kv = pytest.importorskip("ray"), pytest.importorskip("ray.experimental.internal_kv")
    context, stored = mock.Mock(get_node_id=lambda: "b"), {}
    context.get_assigned_resources.return_value = {"GPU": gpus}
    nodes = [{"NodeID": name, "Resources": {"GPU": count}} for name, count in [("a", 8), ("b", 4)]]
    facts = {"is_initialized": True, "get_gpu_ids": [0], "nodes": nodes}
    for name, value in (facts | {"get_runtime_context": context}).items():
        monkeypatch.setattr(ray, name, mock.Mock(return_value=value))
    monkeypatch.setattr(kv, "_internal_kv_put", lambda k, v, overwrite: stored.setdefault(k, v))
    monkeypatch.setattr(kv, "_internal_kv_get", stored.get)
    monkeypatch.setattr(detect, "gpu_count", lambda _: gpus)
    spare = machine.host().spare
    for machine.taken in (0, 20 * GIB):
        with envs.changed({"VLLM_ROCM_HOST_MEMORY_BYTES": None}):
            assert ray_data.start_replica(envs.read, *replicas).host_memory_bytes == spare // parts


def test_a_card_with_its_own_memory_ignores_the_hosts(machine):
    machine.others = 127 * GIB
    machine.start(SMALL, device=replace(STRIX_HALO, shares_host_memory=False))
    assert 107 * GIB < machine.taken <= 108 * GIB


@pytest.mark.parametrize(("layers", "others"), [(SMALL, 6), (MEDIUM, 95)])
def test_the_doctor_predicts_the_cache_of_a_start(machine, monkeypatch, capsys, layers, others):
    machine.others, config = others * GIB, machine.config(layers)
    monkeypatch.setattr(doctor_report, "resolve_config", lambda *_: config)
    monkeypatch.setattr(doctor_report, "kernels", lambda *_, **__: {})
    main(["doctor", "--model", str(machine.folder), "--json"])
    predicted = json.loads(capsys.readouterr().out)["fit"]["kv_cache_tokens"]
    assert predicted == pytest.approx(machine.start(layers), abs=16)


@pytest.mark.parametrize(
    ("arch", "integrated", "own", "lent", "shares"),
    [
        ("gfx1151", 1, 1, 120, True),
        ("gfx1151", 1, 96, 16, False),
        ("gfx1151", 1, "", "", True),
        ("gfx942", 1, 128, 128, True),
        ("gfx1100", 0, 24, 64, False),
    ],
)
def test_memory_that_the_firmware_set_aside_is_not_the_hosts(
    tmp_path, monkeypatch, arch, integrated, own, lent, shares
):
    sizes = {"0000:c5:00.0/mem_info_vram_total": own, "0000:c5:00.0/mem_info_gtt_total": lent}
    write(tmp_path, {name: gib * GIB for name, gib in sizes.items() if gib})
    monkeypatch.setattr(rocm, "_PCI_DEVICES", tmp_path)
    card = SimpleNamespace(name="", total_memory=GIB, multi_processor_count=20, warp_size=32)
    vars(card).update(pci_domain_id=0, pci_bus_id=0xC5, pci_device_id=0)
    vars(card).update(gcnArchName=arch, is_integrated=integrated)
    assert rocm.describe(card).shares_host_memory == shares


def version_2(folder, limit, name="max"):
    files = {name: limit, "current": 10 * GIB, "stat": f"active_file {GIB}\ninactive_file {GIB}"}
    return {f"sys/fs/cgroup/{folder}memory.{file}": text for file, text in files.items()}


def version_1(limit):
    files = {"limit_in_bytes": limit, "usage_in_bytes": 10 * GIB}
    files["stat"] = f"inactive_file 0\ntotal_inactive_file {2 * GIB}"
    return {f"sys/fs/cgroup/memory/memory.{file}": text for file, text in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", version_2("", "max"), (128, 100)),
        ("0::/", version_2("", 32 * GIB), (32, 24)),
        ("0::/user", version_2("user/", 32 * GIB, "high"), (32, 24)),
        ("0::/job/step", version_2("job/", 32 * GIB) | version_2("job/step/", "max"), (32, 24)),
        ("4:memory:/docker/1f\n1:cpu,cpuacct:/\n0::/", version_1(32 * GIB), (32, 24)),
        ("4:memory:/", version_1(2**63 - 4096), (128, 100)),
    ],
)
def test_the_limit_of_a_container_or_job_bounds_the_hosts_memory(tmp_path, cgroup, files, expected):
    meminfo = f"MemTotal:  {128 << 20} kB\nMemFree: 1 kB\nMemAvailable: {100 << 20} kB"
    write(tmp_path, files | {"proc/meminfo": meminfo, "proc/self/cgroup": cgroup})
    assert host_memory.read(tmp_path) == tuple(gib * GIB for gib in expected)
