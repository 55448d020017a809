"""A device with no model, which checks each plan as strictly as it can.

A place in its cache holds a digest of all tokens up to that place, and the next token follows from
the last digest. So a wrong, stale or missing block fails at once.
"""

from contextlib import nullcontext
from types import SimpleNamespace

from vllm_rocm.plan import SCRATCH_BLOCK, StepResult

VOCAB_SIZE = 7


def digests(tokens):
    result = []
    for token in tokens:
        result.append(hash((result[-1] if result else 0, token)))
    return result


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < request.max_len:
        tokens.append(digests(tokens)[-1] % VOCAB_SIZE)
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class FakeExecutor:
    def __init__(self, config, num_blocks):
        self.config, self.num_blocks = config, num_blocks
        self.slots, self.cache = {}, {}
        self.plans, self.events = [], []

    def span(self, name):
        return nullcontext()

    def forward(self, plan):
        self.plans.append(plan)
        self.events.append(f"queue {len(self.plans)}")
        assert sum(plan.num_new) <= self.config.max_num_batched_tokens
        assert len(set(plan.slots)) == len(plan.slots) <= self.config.max_num_seqs
        for slot in plan.releases:
            self.slots.pop(slot, None)
        for new in plan.admissions:
            assert new.slot not in self.slots
            self.slots[new.slot] = SimpleNamespace(
                tokens=new.tokens[:], computed=new.computed, blocks=[]
            )
        for slot, first, blocks in plan.new_blocks:
            assert first == len(self.slots[slot].blocks)
            assert all(SCRATCH_BLOCK < block <= self.num_blocks for block in blocks)
            self.slots[slot].blocks += blocks
        written = set()
        for slot, count, max_len in zip(plan.slots, plan.num_new, plan.max_lens, strict=True):
            seq = self.slots[slot]
            seq.computed += count
            assert count > 0
            assert seq.computed == max_len <= len(seq.tokens)
            for position, digest in list(enumerate(digests(seq.tokens[:max_len])))[-count:]:
                assert self._place(seq, position) not in written
                written.add(self._place(seq, position))
                self.cache[self._place(seq, position)] = digest

    def sample(self):
        plan, number, tokens = self.plans[-1], len(self.plans), {}
        for ticket, slot, samples in zip(plan.tickets, plan.slots, plan.samples, strict=True):
            seq = self.slots[slot]
            read = [self.cache.get(self._place(seq, position)) for position in range(seq.computed)]
            assert read == digests(seq.tokens[: seq.computed])
            assert samples == (seq.computed == len(seq.tokens))
            if samples:
                seq.tokens.append(read[-1] % VOCAB_SIZE)
                tokens[ticket] = seq.tokens[-1:]

        def result():
            self.events.append(f"collect {number}")
            return StepResult(tokens, [])

        return result

    def _place(self, seq, position):
        index, offset = divmod(position, self.config.block_size)
        return seq.blocks[index], offset
