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

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "notes": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 3, "maxItems": 3}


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


def compare(llm: LLM, requests: int) -> dict:
    constraint = StructuredOutputsParams(json=SCHEMA, disable_any_whitespace=True)
    bound = [SamplingParams(max_tokens=1000, structured_outputs=constraint)] * requests
    timed(llm, bound[:1], seed=0)  # indexes the vocabulary, once for the engine
    constrained, outputs = timed(llm, bound, seed=1)
    people = [json.loads(output.text) for output in outputs]
    if any(len(each) != SCHEMA["maxItems"] for each in people):
        raise SystemExit("An output does not follow the schema")
    free = [SamplingParams(max_tokens=len(o.token_ids), ignore_eos=True) for o in outputs]
    unconstrained, _ = timed(llm, free, seed=2)
    return {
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
        print(
            json.dumps(compare(LLM(folder, load_format="dummy", max_model_len=2048), args.requests))
        )


if __name__ == "__main__":
    main()
