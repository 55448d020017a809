"""Functions that vLLM has beside its engine, and that tools import. compat/ gives their paths."""

import gc
import os
import secrets
import sys
from typing import Any

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.text.chat import template_source
from vllm_rocm.text.tokenizer import load_tokenizer


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> Any:
    """The tokenizer that an engine would load. `options` are those of transformers."""
    args = EngineArgs(
        model=os.fspath(tokenizer_name),
        tokenizer_mode=tokenizer_mode,
        trust_remote_code=trust_remote_code,
        revision=revision,
        download_dir=download_dir,
        hf_token=token,
    )
    return load_tokenizer(args, **{"truncation_side": "left"} | options)


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any, *, model_config: Any = None
) -> str | None:
    """The template that `LLM.chat` would use, if there is one."""
    if not (chat_template or tokenizer.chat_template):
        return None
    return template_source(tokenizer, chat_template, bool(tools))


def release_memory(shutdown_ray: bool = False) -> None:
    """In the place of vLLM's teardown. No group of ranks outlives its engine, so little is left."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if shutdown_ray and (ray := sys.modules.get("ray")):
        ray.shutdown()


def random_uuid() -> str:
    return secrets.token_hex(8)
