"""One process of a trainer, as torchrun would start it. It prints what it generated."""

import json
import os
import sys

import torch.distributed as dist

from tests.support.engines import PROMPT, greedy, load_oracle, start, tokens_of
from tests.support.training import load, trained
from vllm_rocm import SamplingParams


def main(folder, size, init_method=None):
    rank, size, world = int(os.environ["RANK"]), int(size), int(os.environ["WORLD_SIZE"])
    if init_method:
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world)
    llm = start(
        folder,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=size,
        enable_sleep_mode=True,
        seed=rank // size,
    )
    found = {"rank": llm.collective_rpc(lambda worker: worker.rank)}
    try:
        tokens_of(llm, [[2 + rank] * 5], greedy(2))
    except ValueError as error:
        found["refusal"] = str(error)
    found["old"] = tokens_of(llm, [PROMPT], greedy(6))[0]
    llm.sleep(2)
    llm.wake_up(["weights"])
    load(llm, trained(load_oracle(folder), rank // size).named_parameters())
    llm.wake_up(["kv_cache"])
    found["new"] = tokens_of(llm, [PROMPT], greedy(6))[0]
    found["sampled"] = tokens_of(llm, [PROMPT[:9], PROMPT], SamplingParams(max_tokens=6))
    if not init_method:  # the trainer may still come after the engine
        dist.init_process_group("gloo")
    dist.barrier()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
