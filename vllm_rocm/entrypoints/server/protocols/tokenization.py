"""/tokenize, /detokenize and /tokenizer_info"""

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.turn import chat_prompt
from vllm_rocm.entrypoints.server.protocols.wire import Json, dumps, flag
from vllm_rocm.entrypoints.server.service import Service


def _token_limit(service: Service) -> int:
    return max(service.engine.max_model_len, 2**17)


def tokenize(service: Service, body: Json) -> Json:
    service.check_model(body)
    token_limit = _token_limit(service)
    if "messages" in body:
        tools = checks.items("tools", body.get("tools", [])) or None
        tokens = chat_prompt(service, body, tools, token_limit)["prompt_token_ids"]
    else:
        text = checks.text("prompt", body.get("prompt"))
        special = flag(body, "add_special_tokens", default=True)
        tokens = service.tokenized(text, special=special, limit=token_limit)["prompt_token_ids"]
    pieces = (
        service.tokenizer.convert_ids_to_tokens(tokens) if flag(body, "return_token_strs") else None
    )
    context = service.engine.max_model_len
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}


def detokenize(service: Service, body: Json) -> Json:
    service.check_model(body)
    last_id, given = len(service.tokenizer) - 1, checks.items("tokens", body.get("tokens"))
    if len(given) > (token_limit := _token_limit(service)):
        raise ValueError(f"The request has {len(given)} tokens, and the limit is {token_limit}")
    tokens = [checks.integer("A token", token, 0, last_id) for token in given]
    return {"prompt": service.tokenizer.decode(tokens)}


def tokenizer_info(service: Service) -> str:
    """As JSON text, in which an added token is its own text."""
    tokenizer = service.tokenizer
    info = {key: each for key, each in tokenizer.init_kwargs.items() if not key.endswith("_file")}
    template = service.options.chat_template or tokenizer.chat_template
    info |= {"tokenizer_class": type(tokenizer).__name__, "chat_template": template}
    return dumps(info | {"name_or_path": tokenizer.name_or_path}, default=str)
