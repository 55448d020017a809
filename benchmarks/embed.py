"""Prompts a second from `LLM.embed`, beside transformers in sorted batches, on BERT-base's shapes.

    python benchmarks/embed.py

Both run in float16 on a GPU, pool by the mean, and return lists of floats.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

from vllm_rocm import LLM

PROMPTS = 4096


@torch.inference_mode()
def in_batches(model: transformers.BertModel, prompts: list[list[int]], size: int) -> list:
    ordered, found = sorted(prompts, key=len), []
    for first in range(0, len(ordered), size):
        some = ordered[first : first + size]
        ids = torch.tensor([each + [0] * (len(some[-1]) - len(each)) for each in some]).cuda()
        states = model(input_ids=ids, attention_mask=(ids != 0).long()).last_hidden_state
        sums = (states * (ids != 0)[..., None]).float().sum(1)
        found.append(torch.nn.functional.normalize(sums))
    return torch.cat(found).tolist()


def rate(embed: Callable[[], object]) -> int:
    """The faster of two runs."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        embed()
        seconds.append(time.perf_counter() - started)
    return round(PROMPTS / min(seconds))


def main() -> None:
    config, rng = transformers.BertConfig(architectures=["BertModel"]), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        mean = {"pooling_type": "MEAN"}
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, pooler_config=mean)
    model = transformers.BertModel(config, add_pooling_layer=False).cuda().half().eval()
    for lengths in ((32, 128), (256, 512)):
        prompts = [rng.choices(range(1, 30000), k=rng.randint(*lengths)) for _ in range(PROMPTS)]
        rates = {"vllm_rocm": rate(partial(llm.embed, prompts, use_tqdm=False))}
        for size in (32, 256):
            rates[f"transformers_{size}"] = rate(partial(in_batches, model, prompts, size))
        print(json.dumps({"tokens": lengths, **rates}), flush=True)


if __name__ == "__main__":
    main()
