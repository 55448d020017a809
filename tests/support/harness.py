"""A step loop on the fake executor, with requests whose tokens it checks."""

from collections import defaultdict

from tests.support.fake_executor import FakeExecutor, block_data, expected_output
from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core.sequence import Request
from vllm_rocm.core.step_loop import EngineCore


class Harness:
    def __init__(self, blocks=64, seqs=8, budget=64, windows=None, state=0, **options):
        config = SchedulerConfig(seqs, budget, **{"block_size": 4} | options)
        self.device = FakeExecutor(config, blocks, windows, state)
        self.core = EngineCore(config, self.device)
        self.scheduler = self.core.scheduler
        self.requests, self.tokens, self.ended = {}, defaultdict(list), {}

    def add(self, name, prompt, new_tokens, received=False, **options):
        capacity = self.device.pool.longest
        max_len = min(len(prompt) + new_tokens, capacity)
        self.requests[name] = Request(name, list(prompt), max_len, **options)
        data = block_data(list(prompt), self.scheduler.config.block_size)
        self.scheduler.add(self.requests[name], data if received and len(data) else None)

    def step(self):
        for update in self.core.step():
            assert update.request_id not in self.ended
            self.tokens[update.request_id] += update.tokens
            if update.finish_reason:
                self.ended[update.request_id] = update

    def abort(self, name):
        self.scheduler.abort(name)
        self.ended.setdefault(name, None)

    def finish(self):
        for _ in range(5000):
            if len(self.ended) == len(self.requests):
                break
            self.step()
        assert self.ended.keys() == self.requests.keys(), "the scheduler is stuck"
        for name, request in self.requests.items():
            expected, update = expected_output(request), self.ended[name]
            assert self.tokens[name] == (expected if update else expected[: len(self.tokens[name])])
        assert self.scheduler.kv.pool.num_free == self.device.pool.num_pages
