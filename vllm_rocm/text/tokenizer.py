"""Loads the tokenizer, and turns text into ids."""

from typing import Any

from vllm_rocm.engine_args import EngineArgs


def load_tokenizer(args: EngineArgs) -> Any:
    from transformers import AutoTokenizer  # takes seconds

    name = args.tokenizer or args.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=args.tokenizer_revision or (None if args.tokenizer else args.revision),
            cache_dir=args.download_dir,
            token=args.hf_token,
            trust_remote_code=args.trust_remote_code,
        )
        # Some families make up an empty tokenizer when a folder holds none.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
    except Exception as error:
        raise ValueError(
            f"The tokenizer of {name} did not load: {error}\n"
            "Name another with `tokenizer`, or use `skip_tokenizer_init` and token ids."
        ) from error
    return tokenizer


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return ids
