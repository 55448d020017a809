"""A tiny model of every family, and of each variant that has code of its own."""


def rope(kind, trained=256, **options):
    return {
        "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options},
        "max_position_embeddings": trained,
    }


WINDOWED = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}
QWEN3_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
ERNIE_MOE = {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 48}
GRANITE = {
    "num_local_experts": 5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "rope-llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "rope-yarn": ("llama", rope("yarn", factor=8.0, original_max_position_embeddings=32)),
    "rope-linear": ("llama", rope("linear", factor=4.0)),
    "rope-dynamic": ("llama", rope("dynamic", trained=24, factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 10}),
    "qwen2": ("qwen2", {}),
    "qwen2-windowed": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-windowed": ("qwen3", {"head_dim": 32, **WINDOWED}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 10}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-half-dense": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "granite-moe": ("granitemoe", GRANITE),
    "ernie": ("ernie4_5", {"use_bias": True}),
    "ernie-moe": ("ernie4_5_moe", ERNIE_MOE),
    "bloom": ("bloom", {}),
    "bloom-residual-from-norm": ("bloom", {"apply_residual_connection_post_layernorm": True}),
    "opt": ("opt", {"ffn_dim": 160}),
    "opt-350m": (
        "opt",
        {
            "ffn_dim": 160,
            "word_embed_proj_dim": 64,
            "num_hidden_layers": 1,
            "do_layer_norm_before": False,
        },
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
