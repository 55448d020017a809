"""The field `truncate_prompt_tokens`, which keeps the end of a prompt."""

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.text.encoding import encode

_FIELD = "truncate_prompt_tokens"


def longest_prompt(service: Service, body: Json) -> int:
    """In tokens, before it is cut."""
    context = service.engine.max_model_len
    return max(2 * context, 2**17) if _FIELD in body else context


def tokens_kept(service: Service, body: Json) -> int | None:
    if _FIELD not in body:
        return None
    checks.one_of("truncation_side", body.get("truncation_side", "left"), ("left",))
    context = service.engine.max_model_len
    if body[_FIELD] == -1:
        return context - 1
    return checks.integer(f"{_FIELD}, unless it is -1,", body[_FIELD], 1, context)


def truncate(service: Service, prompt: Json, kept: int, *, special: bool) -> None:
    """With `special`, the tokenizer has put its own tokens before a text, and those stay."""
    ids, is_text = prompt["prompt_token_ids"], "prompt" in prompt
    if len(ids) <= kept:
        return
    added = encode(service.tokenizer, "", add_special_tokens=special) if is_text else []
    head = [token for token, own in zip(ids, added[: kept - 1], strict=False) if token == own]
    prompt["prompt_token_ids"] = head + (end := ids[len(head) - kept :])
    if is_text:
        prompt["prompt"] = service.tokenizer.decode(end)
