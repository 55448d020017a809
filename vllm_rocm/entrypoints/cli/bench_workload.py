"""The requests of a benchmark."""

import argparse
import random
from dataclasses import dataclass, replace
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive
from vllm_rocm.text_files import read_any_json


@dataclass(frozen=True)
class BenchRequest:
    prompt: list[int]
    output_len: int
    text: str = ""  # the prompt, for a chat


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset-name", choices=["random", "sharegpt"], help="Default: sharegpt if given a path.")
    add("--dataset-path", "--dataset")
    add("--num-warmups", type=natural, default=0, help="Requests to run first, untimed.")
    add("--num-prompts", type=positive, default=1000)
    add("--input-len", "--random-input-len", type=positive, default=1024)
    add("--output-len", "--random-output-len", type=positive, help="Default: 128, or the data's.")
    add("--prefix-len", "--random-prefix-len", type=natural, default=0, help="Shared tokens.")
    add("--random-range-ratio", type=float, default=0.0, help="Lengths vary by this share.")


def uses_sharegpt(args: argparse.Namespace) -> bool:
    if args.dataset_name == "sharegpt" and not args.dataset_path:
        raise ValueError("--dataset-name sharegpt needs --dataset-path")
    return bool(args.dataset_path) and args.dataset_name != "random"


def random_requests_for(
    args: argparse.Namespace, rng: random.Random, vocab_size: int
) -> list[BenchRequest]:
    """As the flags of `add_request_flags` say."""
    spread = checks.number("--random-range-ratio", args.random_range_ratio, 0, 1)
    lengths = (args.input_len, args.output_len or 128, spread, args.prefix_len)
    return random_requests(rng, vocab_size, args.num_prompts, *lengths)


def random_requests(
    rng: random.Random,
    vocab_size: int,
    count: int,
    input_len: int,
    output_len: int,
    spread: float = 0.0,
    prefix_len: int = 0,
) -> list[BenchRequest]:
    """Lengths are uniform within `spread` times their mean, either way."""

    def vary(mean: int) -> int:
        return rng.randint(max(1, round(mean * (1 - spread))), round(mean * (1 + spread)))

    vocabulary = range(vocab_size)
    prefix = rng.choices(vocabulary, k=prefix_len)
    return [
        BenchRequest(prefix + rng.choices(vocabulary, k=vary(input_len)), vary(output_len))
        for _ in range(count)
    ]


def random_chats_for(
    args: argparse.Namespace, rng: random.Random, tokenizer: Any
) -> list[BenchRequest]:
    """Of words that are one token each: the text of any random ids would encode to more."""
    rules = tokenizer.backend_tokenizer
    pieces = rules.decode_batch([[token] for token in range(len(tokenizer))])
    words = sorted({word for word in map(str.strip, pieces) if word.isascii() and word.isalnum()})
    alone, *pairs = rules.encode_batch(["a", *(f"a {word}" for word in words)])
    words = [word for word, pair in zip(words, pairs, strict=True) if len(pair) == len(alone) + 1]
    if not words:
        raise ValueError(f"The tokenizer of {tokenizer.name_or_path} has no words of one token")
    requests = random_requests_for(args, rng, len(words))
    return [replace(each, text=" ".join(words[at] for at in each.prompt)) for each in requests]


def sharegpt_requests(
    rng: random.Random, tokenizer: Any, path: str, count: int, output_len: int | None
) -> list[BenchRequest]:
    """A first turn and the length of its answer, within the limits that vLLM's benchmark sets."""
    try:
        talks = [entry["conversations"] for entry in read_any_json(path)]
        pairs = [(talk[0]["value"], talk[1]["value"]) for talk in talks if len(talk) > 1]
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not in the ShareGPT format: {error!r}") from None
    rng.shuffle(pairs)
    requests = []
    for question, answer in pairs:
        prompt, length = tokenizer.encode(question), output_len or len(tokenizer.encode(answer))
        if 4 <= len(prompt) <= min(1024, 2048 - length) and (output_len or length >= 4):
            requests.append(BenchRequest(prompt, length, question))
        if len(requests) == count:
            return requests
    raise ValueError(f"{path} has {len(requests)} usable conversations, fewer than {count}")


def check_lengths(requests: list[BenchRequest], limit: float) -> None:
    if (longest := max(len(r.prompt) + r.output_len for r in requests)) > limit:
        raise ValueError(f"A request needs {longest} tokens, but max_model_len is {limit}")
