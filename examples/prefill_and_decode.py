"""Two prefill servers, one decode server and the router, on this machine. Ctrl-C ends them all.

    python examples/prefill_and_decode.py [MODEL] [--port 8000] [flags of `vllm-rocm serve`]

Each server takes a GPU, or a share of the CPU.
"""

import argparse
import json
import secrets
import sys

from vllm_rocm import logger
from vllm_rocm.entrypoints.openai.fleet import Fleet, free_port, gpu_shares

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--port", type=int, default=8000)
args, flags = parser.parse_known_args()
logger.configure("INFO")

ports = [free_port(), free_port()]
peers = {"peers": [f"127.0.0.1:{port}" for port in ports]}
roles = [("--prefill", {"kv_role": "kv_producer", "kv_port": port}) for port in ports]
roles.append(("--decode", {"kv_role": "kv_consumer", "kv_connector_extra_config": peers}))
secret = {"VLLM_ROCM_KV_TRANSFER_SECRET": secrets.token_hex(32)}

try:
    with Fleet("127.0.0.1", args.port, grace=30) as fleet:
        routes = ["--vllm-pd-disaggregation", "--policy=cache_aware"]
        for (kind, role), gpus in zip(roles, gpu_shares(len(roles), 1), strict=True):
            words = ["serve", args.model, *flags, "--kv-transfer-config", json.dumps(role)]
            routes += [kind, fleet.add_server(words, {**gpus, **secret})]
        fleet.route(routes)
except (ValueError, OSError, RuntimeError) as error:
    sys.exit(str(error))
