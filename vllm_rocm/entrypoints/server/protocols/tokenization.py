"""/tokenize and /detokenize"""

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.chat import chat_prompt
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag
from vllm_rocm.entrypoints.server.service import Service

_MOST_TOKENS = 2**17  # unless the context is longer


def tokenize(service: Service, body: Json) -> Json:
    service.check_model(body)
    most = max(service.engine.max_model_len, _MOST_TOKENS)
    if "messages" in body:
        tools = checks.items("tools", body.get("tools", [])) or None
        tokens = chat_prompt(service, body, tools, most)["prompt_token_ids"]
    else:
        text = checks.text("prompt", body.get("prompt"))
        special = flag(body, "add_special_tokens", default=True)
        tokens = service.tokenized(text, special=special, limit=most)["prompt_token_ids"]
    pieces = (
        service.tokenizer.convert_ids_to_tokens(tokens) if flag(body, "return_token_strs") else None
    )
    limit = service.engine.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces}


def detokenize(service: Service, body: Json) -> Json:
    service.check_model(body)
    last, given = len(service.tokenizer) - 1, checks.items("tokens", body.get("tokens"))
    if len(given) > (most := max(service.engine.max_model_len, _MOST_TOKENS)):
        raise ValueError(f"The request has {len(given)} tokens, and the limit is {most}")
    return {
        "prompt": service.tokenizer.decode([checks.integer("A token", t, 0, last) for t in given])
    }
