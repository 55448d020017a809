#!/usr/bin/env bash
# Two Ray nodes on this machine, in network namespaces that are joined only to each other. A model
# runs with a rank on each, then a batch with a replica on each. Usage: try_two_ray_nodes.sh MODEL_FOLDER
set -euo pipefail
if [ -z "${INSIDE:-}" ]; then
  INSIDE=1 exec unshare --map-root-user --net --mount --pid --fork --mount-proc --kill-child "$0" "$@"
fi
model=$(realpath "$1") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mount -t tmpfs none /run
ip netns add far
ip link add near type veth peer name far netns far
ip address add 10.9.0.1/24 dev near && ip link set near up && ip link set lo up
ip netns exec far sh -c 'ip address add 10.9.0.2/24 dev far && ip link set far up && ip link set lo up'

# Without that file in its home, Ray asks the clouds' metadata addresses where it is.
echo '{}' >"$work/ray_bootstrap_config.yaml"
export HOME=$work RAY_TMPDIR=$work RAY_USAGE_STATS_ENABLED=0 VLLM_TARGET_DEVICE=cpu
RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=10.9.0.1:6379
ray start --head --node-ip-address 10.9.0.1 --num-cpus 1 --include-dashboard false >/dev/null
ip netns exec far ray start --address "$RAY_ADDRESS" --node-ip-address 10.9.0.2 --num-cpus 1 >/dev/null

python - "$model" <<'PYTHON'
import sys
from vllm_rocm import LLM, SamplingParams

def tokens(llm):
    return llm.generate("The capital of", SamplingParams(temperature=0))[0].outputs[0].token_ids

options = dict(model=sys.argv[1], dtype="float32", num_gpu_blocks_override=64)
two = LLM(**options, tensor_parallel_size=2, distributed_executor_backend="ray")
print("Ranks at", *(seat.address for seat in two.llm_engine.text_engine.executor.ranks._launch.seats))
assert tokens(two) == tokens(LLM(**options))
print("They give one rank's tokens")
PYTHON

for n in $(seq 200); do
  echo "{\"custom_id\": \"$n\", \"url\": \"/v1/completions\", \"body\": {\"prompt\": \"$n\"}}"
done >"$work/in.jsonl"
vllm-rocm run-batch "$model" -i "$work/in.jsonl" -o "$work/out.jsonl" -dp 2 --num-gpu-blocks-override 256
