"""Draft heads for tiny models, and references for them that share no code with the engine."""

from copy import deepcopy

import torch
from safetensors.torch import load_file

from tests.support.families import MODELS
from tests.support.tiny_models import build_model, edit_weights, write_model


def write_model_with_head(folder, echo=False, **sizes):
    """With `echo`, the head passes the next token's embedding on, so some of its drafts pass."""
    write_model(folder, "ernie4_5_moe", **MODELS["ernie-moe"][1] | sizes)

    def add_head(tensors):
        first, size = "model.layers.0.", len(tensors["model.norm.weight"])
        for name, like in list(tensors.items()):
            if name.startswith(first):  # a dense layer
                own = like if echo else like.flatten()[torch.randperm(like.numel())].view_as(like)
                tensors[name.replace(first, "model.mtp_block.0.")] = own.clone()
        for part in ("emb", "hidden"):
            tensors[f"model.mtp_{part}_norm.0.weight"] = torch.rand(size) + 0.5
        joining = torch.randn(size, 2 * size) / size**0.5
        tensors["model.mtp_linear_proj.0.weight"] = torch.eye(size, 2 * size) if echo else joining

    edit_weights(folder, add_head)
    return folder


def head_states(folder, config, hidden, next_tokens):
    """ERNIE's, for positions 0 and on."""
    w = {n.removeprefix("model."): t for n, t in load_file(folder / "model.safetensors").items()}
    block, count = "mtp_block.0", len(hidden)

    def norm(x, name):
        return (
            x
            * (x.pow(2).mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt()
            * w[f"{name}.weight"]
        )

    def project(x, name):
        return x @ w[f"{block}.{name}_proj.weight"].T

    def heads(x, name, turn):
        x = project(x, f"self_attn.{name}").view(count, -1, size := config.head_dim)
        if turn:
            speed = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
            turns = torch.exp(1j * torch.arange(count)[:, None, None] * speed)
            x = torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * turns).flatten(
                2
            )
        return x.repeat_interleave(config.num_attention_heads // x.shape[1], dim=1)

    embedded = norm(w["embed_tokens.weight"][next_tokens], "mtp_emb_norm.0")
    x = (
        torch.cat([embedded, norm(hidden, "mtp_hidden_norm.0")], 1)
        @ w["mtp_linear_proj.0.weight"].T
    )
    y = norm(x, f"{block}.input_layernorm")
    scores = torch.einsum("qhd,khd->hqk", heads(y, "q", True), heads(y, "k", True))
    scores = scores / config.head_dim**0.5 + torch.full((count, count), -torch.inf).triu(1)
    mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), heads(y, "v", False))
    x = x + project(mixed.flatten(1), "self_attn.o")
    y = norm(x, f"{block}.post_attention_layernorm")
    gate = project(y, "mlp.gate")
    return norm(x + project(gate * gate.sigmoid() * project(y, "mlp.up"), "mlp.down"), "norm")


def add_qwen_head(folder, name, fused=False, **sizes):
    """Returns that head, from transformers' layers. It takes states and the next embeddings."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    body = build_model(MODELS[name][0], **MODELS[name][1] | sizes | one_layer).model.eval()
    size = body.config.hidden_size
    body.pre_fc_norm_embedding, body.pre_fc_norm_hidden = deepcopy(body.norm), deepcopy(body.norm)
    body.fc = torch.nn.Linear(2 * size, size, bias=False)
    for norm in (body.pre_fc_norm_embedding, body.pre_fc_norm_hidden):
        torch.nn.init.normal_(norm.weight, std=0.5)
    own = {f"mtp.{key}": t for key, t in body.state_dict().items() if "embed_tokens" not in key}
    if not fused:
        _separate(own, "mtp.layers.0.mlp.experts")
    edit_weights(folder, lambda tensors: tensors.update(own))

    def head(hidden, embedded):
        halves = body.pre_fc_norm_embedding(embedded), body.pre_fc_norm_hidden(hidden)
        return body(inputs_embeds=body.fc(torch.cat(halves, 1))[None], use_cache=False)[0][0]

    return head


def add_deepseek_head(folder, name, fused=False, **sizes):
    """Like `add_qwen_head`. It is stored as one more layer, with an embedding and a head."""
    kind, sizes = MODELS[name][0], MODELS[name][1] | sizes
    layer = f"model.layers.{sizes.get('num_hidden_layers', 2)}"
    sizes |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    body = build_model(kind, **sizes | {"index_topk_pattern": "F"}).model.eval()
    size = body.config.hidden_size
    body.enorm, body.hnorm = deepcopy(body.norm), deepcopy(body.norm)
    body.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
    for norm in (body.enorm, body.hnorm):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    own = {f"{layer}.{key.removeprefix('layers.0.')}": t for key, t in body.state_dict().items()}
    own[f"{layer}.shared_head.norm.weight"] = own.pop(f"{layer}.norm.weight")
    if not fused:
        _separate(own, f"{layer}.mlp.experts")

    def add(tensors):
        own[f"{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors |= own | {f"{layer}.shared_head.head.weight": tensors["lm_head.weight"].clone()}

    edit_weights(folder, add)

    def head(hidden, embedded):
        joined = body.eh_proj(torch.cat([body.enorm(embedded), body.hnorm(hidden)], 1))
        return body(inputs_embeds=joined[None], use_cache=False)[0][0]

    return head


def _separate(tensors, experts):
    if f"{experts}.down_proj" in tensors:
        gate_up, down = (tensors.pop(f"{experts}.{each}_proj") for each in ("gate_up", "down"))
        for kind, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            tensors |= {f"{experts}.{e}.{kind}_proj.weight": t.clone() for e, t in enumerate(stack)}
