"""Tiny seeded pooling models, and what transformers makes of their prompts."""

import json

import torch
import transformers
from tokenizers import processors

from tests.support.tiny_models import SIZES, byte_level_tokenizer

ENCODERS = ("bert", "roberta", "xlm-roberta")
PAD = 1
_ENCODER_SIZES = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 256}
_ENCODER_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": PAD}
_ENCODER_SIZES |= {"max_position_embeddings": 128}


def write_pooling_model(folder, kind="bert", labels=0, **overrides):
    """With no `labels` it is saved bare. Returns transformers' model."""
    sizes = (_ENCODER_SIZES if kind in ENCODERS else SIZES) | {"num_labels": labels or 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"pad_token_id": PAD} | overrides)
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if "norm" in name.lower() and name.endswith("weight"):
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    rules, pair = byte_level_tokenizer(), "<s> $A </s> $B:1 </s>:1"
    if kind != "bert":
        pair = "<s> $A </s> </s> $B </s>"
    rules.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=rules, **special).save_pretrained(folder)
    return model.requires_grad_(False)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *modules, package="sentence_transformers.models"):
    """After the Transformer. Each is a class's name, and its config or None."""
    listed = [{"path": "", "type": f"{package}.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"{package}.{kind}"})
        if config is not None:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", listed)


def pooled_by(mode):
    return "Pooling", {"pooling_mode": mode}


def states_of(model, prompt):
    ids = torch.tensor([prompt], device=model.device)
    return model.base_model(ids, use_cache=False).last_hidden_state[0].float().cpu()


POOLS = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: (w := torch.arange(1.0, len(x) + 1)) @ x / w.sum(),
}


def expected_vectors(model, prompts, *modes):
    states = (states_of(model, prompt) for prompt in prompts)
    return torch.stack([torch.cat([POOLS[mode](x) for mode in modes]) for x in states])


def pair_logits(model, tokenizer, query, documents, **options):
    options |= {"return_token_type_ids": True, "return_tensors": "pt"}
    inputs = (tokenizer([query], [each], **options).to(model.device) for each in documents)
    if model.config.model_type not in ENCODERS:
        inputs = ({"input_ids": each["input_ids"]} for each in inputs)
    return torch.cat([model(**each).logits for each in inputs]).float().cpu()


def embeddings(llm, prompts, **options):
    outputs = llm.embed(prompts, use_tqdm=False, **options)
    return torch.tensor([each.outputs.embedding for each in outputs])


def scores(llm, query, documents, **options):
    outputs = llm.score(query, documents, use_tqdm=False, **options)
    return torch.tensor([each.outputs.score for each in outputs])


def unit(x):
    return torch.nn.functional.normalize(x, dim=-1)


def assert_close(found, expected, tolerance=5e-5):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=tolerance, rtol=0)
