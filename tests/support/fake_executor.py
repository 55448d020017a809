"""A device with no model, which checks each plan as strictly as it can.

A place in its cache holds its table and a digest of all tokens up to that place, and the next token
follows from the last digest. So a wrong, stale or missing page fails at once. Each page of a
recurrent state holds the digest of all tokens that the state has taken in.
"""

import itertools
import math
import random
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from vllm_rocm.cache_layout import CacheGroup, PoolShape
from vllm_rocm.core.cache import states
from vllm_rocm.plan import SCRATCH_PAGE, BeamChoice, Extension, StepResult, TokenScore

VOCAB_SIZE = 7


def digests(tokens):
    result = []
    for token in tokens:
        result.append(hash((result[-1] if result else 0, token)))
    return result


def as_seen(tokens, images):
    """The tokens of an image stand for other things than the same ones of another."""
    tokens = tokens[:]
    for image in images:
        own = tokens[image.start : image.end]
        tokens[image.start : image.end] = [token + 100 * image.digest[0] for token in own]
    return tokens


def next_token(digest, seed):
    return (hash((digest, seed)) if seed else digest) % VOCAB_SIZE


def expected_output(request, seed=0):
    tokens = list(request.prompt)
    while len(tokens) < request.max_len:
        tokens.append(next_token(digests(tokens)[-1], seed))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def logprob(digest, token):
    return -random.Random(hash((digest, token))).random()


def best_extensions(beams, width, ending):
    """`beams` are (digest, total)."""
    every = [
        Extension(parent, token, logprob(digest, token), 1)
        for parent, (digest, total) in enumerate(beams)
        for token in range(VOCAB_SIZE)
        if total > -math.inf and (token < 2 or digest % 3)  # bans now and then thin the beams out
    ]
    every.sort(key=lambda each: -beams[each.parent][1] - each.logprob)
    return BeamChoice(
        [each for each in every if each.token not in ending][:width],
        [each for each in every if each.token in ending][:width],
    )


def expected_beams(request):
    """With no early end."""
    width, penalty = request.beams.width, request.beams.length_penalty
    live, done = [([], 0.0)], []
    for _ in range(request.max_len - len(request.prompt)):
        beams = [(digests(request.prompt + tokens)[-1], total) for tokens, total in live]
        live, ended = (
            [([*live[e.parent][0], e.token], live[e.parent][1] + e.logprob) for e in each]
            for each in list(best_extensions(beams, width, request.stop_token_ids))
        )
        done += ended
    ranked = sorted(done + live, key=lambda beam: -beam[1] / len(beam[0]) ** penalty)
    return [tokens for tokens, _ in ranked[:width]]


def count_of(config):
    return config.speculation.num_speculative_tokens if config.speculation else 0


def block_data(prompt, block_size):
    """What another server would send."""
    full = (len(prompt) - 1) // block_size
    return np.array(digests(prompt)[: full * block_size]).reshape(full, block_size)


def random_states(rng, monkeypatch):
    """The pages of a state. Snapshots then come every few tokens."""
    monkeypatch.setattr(states, "_PROMPT_STRIDE", rng.choice([4, 12, 8192]))
    monkeypatch.setattr(states, "_OUTPUT_STRIDE", rng.choice([4, 8, 12]))
    return rng.choice([1, 2, 5])


def random_windows(rng):
    """For each group of the cache, its window and its pages a block."""
    windows = rng.sample([0, 0, 0, 1, 2, 3, 5, 6, 9], rng.randint(1, 3))
    return {window: rng.randint(1, 3) for window in sorted(windows)}


class FakeExecutor:
    accuracy = 0.7  # of each draft
    rescales_after = math.inf

    def __init__(self, config, num_pages, windows=None, state_pages=0):
        groups = [CacheGroup(config.block_size, *each) for each in (windows or {0: 1}).items()]
        self.config, self.pool = config, PoolShape(num_pages, tuple(groups), state_pages)
        self._windows = [group.window for group in groups for _ in range(group.pages)]  # by table
        self.slots, self.cache = {}, {}
        self.plans, self.events = [], []
        self._luck, self._drafts = random.Random(0), {}

    def span(self, name):
        return nullcontext()

    def forward(self, plan):
        self.plans.append(plan)
        self.events.append(f"queue {len(self.plans)}")
        assert (
            sum(plan.num_new) + len(plan.drafting) * count_of(self.config)
            <= self.config.max_num_batched_tokens
        )
        assert len(set(plan.slots)) == len(plan.slots) <= self.config.max_num_seqs
        for slot in plan.releases:
            self.slots.pop(slot, None)
        for new in plan.admissions:
            assert new.slot not in self.slots
            self.slots[new.slot] = SimpleNamespace(
                tokens=as_seen(new.tokens, new.images),
                computed=new.computed,
                pages={},
                seed=new.sampling.seed,
                images=new.images,
            )
            assert all(each.pixels or each.end <= new.computed for each in new.images)
            self.slots[new.slot].rotary_len = new.rotary_len or new.prompt_len
            self.slots[new.slot].state, self.slots[new.slot].shared = new.state_pages, new.shared
            assert len(new.state_pages) == self.pool.state_pages
        for slot, table, first, pages in plan.new_pages:
            assert all(SCRATCH_PAGE < page <= self.pool.num_pages for page in pages)
            self.slots[slot].pages |= {(table, at): page for at, page in enumerate(pages, first)}
        held = {page for seq in self.slots.values() for page in seq.pages.values()}
        owned = [page for seq in self.slots.values() for page in seq.state]
        owned += [page for each in plan.snapshots for page in each.pages]
        assert len(set(owned) - held) == len(owned), "a state's page has another owner"
        held.update(page for seq in self.slots.values() for page in seq.state)
        filled = [*plan.page_copies, *(b for blocks, _ in plan.block_loads for b in blocks)]
        assert held.issuperset(filled), "a page is written for a sequence that has left"
        assert len(set(filled)) == len(filled), "a page is filled twice"
        for blocks, data in plan.block_loads:
            places = itertools.product(blocks, range(self.config.block_size))
            self.cache |= {at: (0, d) for at, d in zip(places, data.ravel().tolist(), strict=True)}
        self.cache |= {
            (target, offset): self.cache.get((source, offset))
            for target, source in plan.page_copies.items()
            for offset in range(self.config.block_size)
        }
        readers = Counter(page for seq in self.slots.values() for page in self._pages_read(seq))
        written = set()
        self._drafts = {plan.tickets[at]: self._propose(plan.slots[at]) for at in plan.drafting}
        for ticket, slot, count, max_len in zip(
            plan.tickets, plan.slots, plan.num_new, plan.max_lens, strict=True
        ):
            seq, drafts = self.slots[slot], self._drafts.get(ticket, [])
            own = self._pages_read(seq)
            seq.computed += count
            assert count > 0
            assert not any(i.two_way and i.start < seq.computed < i.end for i in seq.images)
            assert 0 <= max_len - seq.computed <= count_of(self.config)
            assert seq.computed <= len(seq.tokens)
            assert max_len + len(drafts) <= self.config.max_model_len
            every = self._digests(seq, seq.tokens[: seq.computed] + drafts)
            positions = range(max(seq.shared, seq.computed - count), len(every))
            if start := seq.computed - count:
                assert self._state_in(seq.state) == self._state_of(every[start - 1])
            for each in (each for each in plan.snapshots if each.slot == slot):
                assert start < each.length <= seq.computed == max_len
                assert not drafts
                self._write_state(each.pages, self._state_of(every[each.length - 1]))
            assert self._is_long(seq.rotary_len) or not self._is_long(len(every))
            for table, position in itertools.product(range(len(self._windows)), positions):
                page, _ = place = self._place(seq, table, position)
                assert place not in written
                # A prompt's blocks are offered to others in the very step that fills them.
                assert count > 1 or readers[page] == (page in own), "a shared page is written"
                written.add(place)
                self.cache[place] = table, every[position]

    def _state_of(self, digest):
        return [("state", index, digest) for index in range(self.pool.state_pages)]

    def _state_in(self, pages):
        return [self.cache.get((page, 0)) for page in pages]

    def _write_state(self, pages, state):
        self.cache |= {(page, 0): part for page, part in zip(pages, state, strict=True)}

    def _is_long(self, length):
        return length > self.rescales_after

    def _digests(self, seq, tokens):
        """Under LongRoPE, a long sequence's keys are not those of a short one."""
        return [~each if self._is_long(seq.rotary_len) else each for each in digests(tokens)]

    def _read(self, seq, new):
        """Checks all that its `new` last tokens see. Returns the digests of all its tokens."""
        expected = self._digests(seq, seq.tokens[: seq.computed])
        for table in range(len(self._windows)):
            for at in range(self._first_seen(table, seq.computed - new), seq.computed):
                assert self.cache.get(self._place(seq, table, at)) == (table, expected[at])
        return digests(seq.tokens[: seq.computed])

    def _propose(self, slot):
        seq = self.slots[slot]
        tokens = seq.tokens[:]
        for _ in range(count_of(self.config)):
            wrong = self._luck.random() > self.accuracy
            tokens.append((next_token(digests(tokens)[-1], seq.seed) + wrong) % VOCAB_SIZE)
        return tokens[len(seq.tokens) :]

    def sample(self, masks):
        plan, number = self.plans[-1], len(self.plans)
        result, read = StepResult({}, []), {}
        for ticket, slot, samples, new in zip(
            plan.tickets, plan.slots, plan.samples, plan.num_new, strict=True
        ):
            seq = self.slots[slot]
            read[ticket] = self._read(seq, new)
            assert samples == (seq.computed == len(seq.tokens))
            if samples:
                seq.tokens.append(next_token(read[ticket][-1], seq.seed))
                result.tokens[ticket] = seq.tokens[-1:]
            for draft in self._drafts.get(ticket, []):
                result.drafted[ticket] = count_of(self.config)
                if draft != seq.tokens[-1]:
                    break
                seq.computed += 1
                seq.tokens.append(next_token(self._read(seq, 1)[-1], seq.seed))
                result.tokens[ticket].append(seq.tokens[-1])
            last = self._digests(seq, seq.tokens[: seq.computed])[-1]
            self._write_state(seq.state, self._state_of(last))
        for ticket, blocks in plan.block_reads.items():
            offsets = range(self.config.block_size)
            result.blocks[ticket] = np.array(
                [[self.cache[b, at][1] for at in offsets] for b in blocks]
            )
        for span in plan.prompt_spans:
            row = plan.tickets.index(span.ticket)
            assert (
                plan.max_lens[row] - plan.num_new[row]
                <= span.first
                < span.end
                <= plan.max_lens[row]
            )
            scores = [
                TokenScore(each, 1, [], []) for each in read[span.ticket][span.first : span.end]
            ]
            result.prompt_scores.append((span, scores))
        for step in plan.beams:
            result.beams[step.tickets[0]] = self._advance_beams(step, read)

        def collect():
            self.events.append(f"collect {number}")
            return result

        return collect

    def _advance_beams(self, step, read):
        size, seqs = self.config.block_size, [self.slots[slot] for slot in step.slots]
        assert {seq.computed for seq in seqs} == {step.length}
        for table in range(len(self._windows)):
            for block in range(self._first_seen(table, step.length) // size, step.common):
                assert len({seq.pages[table, block] for seq in seqs}) == 1
        totals = [s.total if math.isnan(t) else t for s, t in zip(seqs, step.totals, strict=True)]
        beams = [(read[ticket][-1], t) for ticket, t in zip(step.tickets, totals, strict=True)]
        choice = best_extensions(beams, step.width, step.ending_token_ids)
        full, rest = divmod(step.length, size)
        tables = range(len(self._windows))
        traded = list(itertools.product(tables, range(step.common, full)))
        before = [(s.tokens[: step.length], {at: s.pages[at] for at in traded}) for s in seqs]
        partial = list(itertools.product(tables, range(full * size, full * size + rest)))
        partials = [[self.cache[self._place(s, *at)] for at in partial] for s in seqs]
        forked = [self._state_in(seq.state) for seq in seqs]
        dead = itertools.repeat(Extension(0, 0, -math.inf, 1))
        for seq, each in zip(seqs, itertools.chain(choice.continued, dead), strict=False):
            tokens, pages = before[each.parent]
            seq.pages |= pages
            self._write_state(seq.state, forked[each.parent])
            seq.tokens, seq.total = [*tokens, each.token], totals[each.parent] + each.logprob
            places = (self._place(seq, *at) for at in partial)
            self.cache |= dict(zip(places, partials[each.parent], strict=True))
        return choice

    def _first_seen(self, table, position):
        return max(0, position + 1 - self._windows[table]) if self._windows[table] else 0

    def _pages_read(self, seq):
        """By its next token, as far as they are written."""
        return {
            self._place(seq, table, at)[0]
            for table in range(len(self._windows))
            for at in range(self._first_seen(table, seq.computed), seq.computed)
        }

    def _place(self, seq, table, position):
        index, offset = divmod(position, self.config.block_size)
        return seq.pages[table, index], offset
