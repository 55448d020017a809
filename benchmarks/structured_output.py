#!/usr/bin/env python3
"""Time 64 requests under a JSON schema beside the same lengths with no constraint.

The model is one of race.py's, with a made-up byte-level vocabulary of its full size.
"""

import argparse
import json
import random
import string
import tempfile
import time
from pathlib import Path

import race

from vllm_rocm import LLM, SamplingParams
from vllm_rocm.sampling_params import StructuredOutputsParams


def schema(name: dict, notes: dict) -> dict:
    fields = {
        "name": {"type": "string", **name},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "notes": {"type": "string", **notes},
    }
    person = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "array", "items": person, "minItems": 3, "maxItems": 3}


# By name: the schema, and a bias on the quotation mark. A random model needs one to end a string,
# here after some 25 tokens. Without, every string runs into its limit, where masks cost most.
CASES = {
    "free strings": (schema({}, {}), 8.5),
    "strings at their maxLength": (schema({"maxLength": 40}, {"maxLength": 200}), 0.0),
}


def write_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    rng, pieces = random.Random(0), dict.fromkeys(["<a>", "<b>", "</s>"])
    pieces |= dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(pieces) < size:
        letters = rng.choices([string.ascii_lowercase, string.digits, '{}[]",:.-'], [96, 1, 3])[0]
        word = "".join(rng.choices(letters, k=rng.randint(1, 9 if letters.isalpha() else 3)))
        pieces[rng.choice(["", "\u0120"]) + word] = None  # U+0120 spells a space
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<a>", "<b>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def timed(llm: LLM, settings: list[SamplingParams], seed: int) -> tuple[float, list]:
    rng = random.Random(seed)
    prompts = [rng.choices(range(10, 100000), k=128) for _ in settings]
    started = time.perf_counter()
    outputs = [output.outputs[0] for output in llm.generate(prompts, settings, use_tqdm=False)]
    return sum(len(o.token_ids) for o in outputs) / (time.perf_counter() - started), outputs


def compare(llm: LLM, requests: int, case: str) -> dict:
    constraint = StructuredOutputsParams(
        json=CASES[case][0], disable_any_whitespace=True, disable_additional_properties=True
    )
    bias = {llm.get_tokenizer().convert_tokens_to_ids('"'): CASES[case][1]}
    bound = [
        SamplingParams(max_tokens=1000, structured_outputs=constraint, logit_bias=bias)
    ] * requests
    timed(llm, [SamplingParams(structured_outputs=constraint)], seed=0)  # indexes the vocabulary
    constrained, outputs = timed(llm, bound, seed=1)
    people = [json.loads(output.text) for output in outputs]
    if any(len(each) != 3 for each in people):
        raise SystemExit("An output does not follow the schema")
    free = [
        SamplingParams(max_tokens=len(o.token_ids), ignore_eos=True, logit_bias=bias)
        for o in outputs
    ]
    unconstrained, _ = timed(llm, free, seed=2)
    return {
        "case": case,
        "output_tokens": sum(len(output.token_ids) for output in outputs),
        "constrained_tok_s": round(constrained),
        "unconstrained_tok_s": round(unconstrained),
        "ratio": round(constrained / unconstrained, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama-8b", choices=["llama-8b", "qwen3-0.6b"])
    parser.add_argument("--requests", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        race.write_model(Path(folder), race.MODELS[args.model])
        write_tokenizer(Path(folder), race.MODELS[args.model]["vocab_size"])
        llm = LLM(folder, load_format="dummy", max_model_len=2048)
        for case in CASES:
            print(json.dumps(compare(llm, args.requests, case)), flush=True)


if __name__ == "__main__":
    main()
