"""Kimi K2 and K2.5 as they are published: DeepSeek V3 under other names, with code of their own."""

import json
from functools import partial

import pytest

from tests.support.engines import assert_agrees, load_oracle, start
from tests.support.families import LATENT, ONE_GROUP
from tests.support.packed_models import compressed, group_of, pack_tensors, packed, rewrite
from tests.support.tiny_models import edit_json, wrap, write_model

YARN = {"factor": 8.0, "original_max_position_embeddings": 32, "beta_fast": 1.0, "beta_slow": 1.0}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
ROPE = {"rope_theta": 500.0, "rope_scaling": YARN | {"type": "yarn"}}
# Like the published one, it keeps RoPE under the older names, and calls its base class last.
OWN_CLASS = """
from transformers import PretrainedConfig

class Own(PretrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, max_position_embeddings=9, rope_theta=9.0, rope_scaling=None, **others):
        self.max_position_embeddings = max_position_embeddings
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**others)
"""


def write(folder):
    sizes = LATENT | ONE_GROUP | {"moe_intermediate_size": 64}
    rope = YARN | {"rope_type": "yarn", "rope_theta": 500.0}
    return write_model(folder, "deepseek_v3", **sizes, rope_parameters=rope)


def publish(folder):
    newer = ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim")
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Own"}}
    edit_json(folder / "config.json", *newer, **own, **ROPE)
    (folder / "own.py").write_text(OWN_CLASS)


@pytest.mark.parametrize("trust", [False, True])
def test_k2_runs_as_deepseek_v3(tmp_path, trust):
    oracle = load_oracle(write(tmp_path))
    publish(tmp_path)
    assert_agrees(start(tmp_path, trust_remote_code=trust), oracle)


@pytest.mark.parametrize(("name", "trust"), [("KimiK25", True), ("Kimi_K25", False)])
def test_k25_loads_its_text_model_with_int4_experts(tmp_path, name, trust):
    ignore = ("lm_head", "re:.*(self_attn|shared_experts).*", r"re:.*mlp\.(gate|up|down)_proj")
    config = compressed("pack-quantized", group_of("int", 4, 32), ignore=ignore)
    pack = partial(pack_tensors, packers={"": partial(packed, group=32)}, layers=r"\.experts\.\d")
    model, wide = rewrite(write(tmp_path / "wide"), config, pack)
    publish(model)
    outer = {"model_type": "kimi_k25", "auto_map": {"AutoConfig": "absent.Wrapper"}}
    wrap(model, f"{name}ForConditionalGeneration", "language_model.model.", **outer)
    assert "quantization_config" not in json.loads((model / "config.json").read_text())
    assert b"experts.11.up_proj.weight_packed" in (model / "model.safetensors").read_bytes()
    assert_agrees(start(model, trust_remote_code=trust), load_oracle(wide))
