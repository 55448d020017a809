import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.tiny_models import edit_json
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.platforms.diagnosis import faults
from vllm_rocm.tuning.verdicts import pinned_choices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The root of a healthy AMD machine."""
    for name in ("dev/kfd", "dev/dri/renderD128", "sys/bus/pci/devices/0/vendor"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("0x1002\n")
    (tmp_path / "sys/bus/pci/devices/0/class").write_text("0x120000\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    return tmp_path


@pytest.mark.parametrize(("cuda", "build"), [(None, "CPU"), ("13.0", "CUDA")])
def test_the_wrong_torch_on_an_amd_machine_is_explained(machine, monkeypatch, cuda, build):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (fault,) = faults({}, machine)
    assert f"is a {build} build" in fault
    assert faults({}, machine / "no-card") == []


def test_a_driver_that_is_missing_or_closed_is_explained(machine, monkeypatch):
    assert faults({}, machine) == []
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert "may not open /dev/kfd" in faults({}, machine)[0]
    (machine / "dev/kfd").unlink()
    assert "--device /dev/kfd" in faults({}, machine)[0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HIP": "1"}, None),
        ({"ROCR": "4,5", "HIP": "0,1", "CUDA": "0, 1"}, None),
        ({"ROCR": "3", "CUDA": "0,1"}, "counts past"),
        ({"HIP": "0", "CUDA": "1"}, "disagree"),
        ({"ROCR": ""}, "hides every GPU"),
    ],
)
def test_visibility_variables_that_conflict_are_explained(machine, variables, message):
    found = faults({f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}, machine)
    assert [message in fault for fault in found] == ([True] if message else [])


def test_the_doctor_knows_what_an_absent_card_gets_and_whether_a_model_fits(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny, tmp_path / "70b")
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "vocab_size": 128256,
    }
    edit_json(
        folder / "config.json", num_attention_heads=64, num_key_value_heads=8, head_dim=128, **sizes
    )
    assert main(["doctor", "--arch", "gfx942", "--model", str(folder), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fit"]["weight_bytes"] == 2 * 70_553_706_496
    assert {row["site"]: row["chosen"] for row in report["kernels"]}[
        "decode_attention rows 17-"
    ] == "native"
    assert main(["doctor", "--arch", "gfx1100", "--model", str(folder)]) == 1
    assert "Does not fit: 132.2 GiB" in capsys.readouterr().out  # with its padding


def test_the_doctor_reports_a_bad_flag_instead_of_dying_of_it(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_ROCM_GRAPHS", "maybe")
    assert main(["doctor"]) == 1
    assert "FAULT     VLLM_ROCM_GRAPHS='maybe' is not valid" in capsys.readouterr().out


def test_every_pin_of_a_released_tuning_file_names_a_site_and_one_of_its_rivals(tmp_path, capsys):
    """The file has the last rival of each site, as the first release named them for this model."""
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"hidden_size": 2048, "intermediate_size": 14336, "vocab_size": 128256}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
    config |= {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--arch=gfx942", "--quantization=fp8", "--kv-cache-dtype=fp8", "--json"]
    assert main(["doctor", str(tmp_path), *options]) == 0
    rows = json.loads(capsys.readouterr().out)["kernels"]
    pins = pinned_choices(Path(__file__).with_name("pins_version_1.json"))
    added = {row["site"] for row in rows} - pins.keys()
    of_two_libraries = {site for site in added if site.endswith(("65-128", "129-512", "513-"))}
    assert added - of_two_libraries == {"locate_tokens", "prefill_attention rows 1-512"}
    rows = [row for row in rows if row["site"] in pins]
    assert len(rows) == len(pins)
    assert [row for row in rows if pins[row["site"]] not in (row["chosen"], *row["rivals"])] == []
