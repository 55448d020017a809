"""Two prefill servers and a decode server behind one address, on this machine. Ctrl-C ends them.

    python examples/prefill_and_decode.py [MODEL] [flags of `vllm-rocm serve`]

Each server takes GPUs of its own, or a share of the CPU.
"""

import json
import secrets
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

from vllm_rocm import envs
from vllm_rocm.entrypoints.cli import serve, service_flags
from vllm_rocm.entrypoints.cli.main import build_parser
from vllm_rocm.entrypoints.server import listener
from vllm_rocm.entrypoints.server.fleet import router
from vllm_rocm.entrypoints.server.fleet.launch import fleet
from vllm_rocm.entrypoints.server.protocols import wire

ONLY_PREFILL = {
    "kv_transfer_params": {"do_remote_decode": True},
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "max_output_tokens": 1,
    "min_tokens": None,
    "stream": False,
    "stream_options": None,
}


def prefill_then_decode(replicas):
    prefill, decode = router.balanced(replicas[:-1]), replicas[-1].ask

    @asynccontextmanager
    async def ask(method, path, data):
        if path in router.PROMPT_FIELDS:
            body = wire.loads(data)
            async with prefill(method, path, json.dumps(body | ONLY_PREFILL).encode()) as reply:
                # Without an offer, the decode server computes the prompt, or says what is wrong.
                offer = (await reply.json()).get("kv_transfer_params")
            data = json.dumps(body | {"kv_transfer_params": offer}).encode()
        async with decode(method, path, data) as reply:
            yield reply

    return ask


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


ports = [free_port(), free_port()]
peers = {"peers": [f"127.0.0.1:{port}" for port in ports]}
roles = [{"kv_role": "kv_producer", "kv_port": port} for port in ports]
roles.append({"kv_role": "kv_consumer", "kv_connector_extra_config": peers})
envs.change({"VLLM_ROCM_KV_TRANSFER_SECRET": secrets.token_hex(32)})

try:
    args = build_parser().parse_args(["serve", "--host=127.0.0.1", *sys.argv[1:]])
    if not (args.model or args.model_tag):
        args.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine_args, start = serve.read(args)
    engine_args = service_flags.for_replicas(engine_args)
    engines = [replace(engine_args, kv_transfer_config=role) for role in roles]
    listener.serve(args, fleet(engines, start, prefill_then_decode))
except (ValueError, OSError, RuntimeError) as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
