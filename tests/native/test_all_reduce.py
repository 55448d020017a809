"""The all-reduce in the emulator: each rank is a thread, and falls behind at random."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.native import emulated_code, load_copy
from vllm_rocm import envs
from vllm_rocm.distributed import custom_all_reduce as custom
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.native.all_reduce import AllReduce, Link, link_to
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.platforms import rocm, traits

CPU = torch.device("cpu")


def connected(count, arch="gfx942", seconds=60):
    ends = [AllReduce(load_copy(emulated_code(arch)), CPU, rank, seconds) for rank in range(count)]
    for end in ends:
        end.open([each.handle for each in ends])
    return ends


def on_all(ends, work):
    with ThreadPoolExecutor(len(ends)) as pool:
        return list(pool.map(work, range(len(ends)), ends))


@pytest.mark.parametrize(
    ("count", "arch", "sums"),
    [(2, "gfx1100", 3000), (4, "gfx942", 2000), (6, "gfx1201", 1000), (8, "gfx942", 1000)],
)
@pytest.mark.slow
def test_changing_sums_are_exact_across_the_wrap_of_the_counters(count, arch, sums):
    """The counters start 20 rounds short of wrapping."""
    base = torch.arange(4 * 600.0)

    def wrong_sums(rank, end):
        wrong = []
        for turn in range(sums):
            part = base[: 4 * (600 if turn % 50 == 7 else 1 + turn % 61)]  # seldom two workgroups
            got = end(part * (rank + 1) + turn, shots=1 + (turn % 5 in (1, 2)))
            if not torch.equal(got, part * (count * (count + 1) // 2) + count * turn):
                wrong.append(turn)
        return wrong, end.trouble()

    assert on_all(connected(count, arch), wrong_sums) == [([], None)] * count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("count", "shots", "chunks"),
    [(2, 1, 32 * 8192 + 33), (2, 2, 32 * 16384 + 1), (4, 2, 3), (6, 2, 1031), (8, 1, 517)],
)
def test_every_rank_gets_the_bits_of_a_float32_sum_in_rank_order(count, shots, chunks, dtype):
    """The two long ones overflow a tray, and so take a second pass."""
    torch.manual_seed(0)
    inputs = torch.randn(count, chunks * 16 // dtype.itemsize).to(dtype)
    expected = sum(inputs.float()).to(dtype)
    results = on_all(connected(count), lambda rank, end: end(inputs[rank].clone(), shots))
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("shots", [1, 2])
def test_an_absent_rank_times_out_by_name_and_leaves_nan(shots):
    ends = connected(4, seconds=1)

    def twice(rank, end):
        if rank == 2:
            return None
        first = end(torch.ones(64), shots)
        trouble, end.seconds = end.trouble(), 10**6  # it must not wait again
        return trouble, bool(torch.cat([first, end(torch.ones(64), shots)]).isnan().all())

    failed = ("Rank 2 did not reach an all-reduce in 1 s", True)
    assert on_all(ends, twice) == [failed, failed, None, failed]


def test_what_the_kernel_cannot_sum_is_refused():
    three, two = connected(3)[0], connected(2)[0]
    for end, x in ((three, torch.ones(4)), (two, torch.ones(5)[1:]), (two, torch.ones(4).int())):
        with pytest.raises(NativeError, match="does not take this shape"):
            end(x, 1)


def test_only_one_hop_of_xgmi_is_a_direct_link():
    library = load_copy(emulated_code("gfx942"))
    links = [link_to(peer, library, CPU) for peer in (0, 7, 8, 9, 10)]
    assert links == [Link.DIRECT, Link.DIRECT, Link.REACHABLE, Link.REACHABLE, Link.NONE]


class ThreadGroup(Group):
    def __init__(self, rank, board, barrier):
        super().__init__(rank, len(board))
        self._board, self._barrier = board, barrier

    def exchange(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        everyone = list(self._board)
        self._barrier.wait()
        return everyone

    def all_reduce(self, x):
        return sum(self.exchange(x))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, None),
        ("no library", "on rank 2: it did not build"),
        ("far apart", "the GPUs are not all linked directly"),
        ("wrong sums", "on rank 2: its sums are not the library's"),
    ],
)
def test_ranks_pass_the_check_at_start_together_or_fall_back_together(fault, reason):
    board, barrier = [None] * 4, threading.Barrier(4, timeout=120)

    def start(rank, library):
        group, own_fault = ThreadGroup(rank, board, barrier), fault if rank == 2 else None

        def load():
            if own_fault == "no library":
                raise RuntimeError("it did not build")
            return library

        try:
            kernel = custom.connect(
                group, load, CPU, [0, 1, 2, 8 if own_fault == "far apart" else 3], over_pcie=True
            )
            spoilt = mock.Mock(side_effect=lambda *a: kernel(*a) + 1, trouble=kernel.trouble)
            custom.check(
                group, spoilt if own_fault == "wrong sums" else kernel, CPU, torch.bfloat16
            )
        except custom.Unusable as error:
            return str(error)

    assert on_all([load_copy(emulated_code("gfx942")) for _ in range(4)], start) == [reason] * 4


@pytest.mark.parametrize(
    ("platform", "flag", "peer", "connects"),
    [("rocm", "", 1, True), ("rocm", "", 8, False), ("rocm", "1", 8, True), ("cuda", "", 8, True)],
)
def test_two_amd_cards_need_xgmi_unless_the_flag_forces_it(platform, flag, peer, connects):
    board, barrier = [None] * 2, threading.Barrier(2, timeout=120)
    card = replace(rocm.CARDS["gfx1201"], platform=platform)
    allowed = traits.may_reduce_over_pcie(card, envs.read({"VLLM_ROCM_CUSTOM_ALL_REDUCE": flag}))

    def start(rank, library):
        group = ThreadGroup(rank, board, barrier)
        with suppress(custom.Unsuited):
            return custom.connect(group, lambda: library, CPU, [0, peer], over_pcie=allowed)

    ends = on_all([load_copy(emulated_code("gfx942")) for _ in range(2)], start)
    assert [end is not None for end in ends] == [connects] * 2


def test_sizes_beyond_those_that_it_won_go_to_the_library():
    chosen = custom.CustomAllReduce(None, [custom.ONE_SHOT, custom.TWO_SHOTS])
    sizes = (16, 8192, 8208, 16384, 16400, 24)
    ways = [chosen.shots_for(torch.empty(size, dtype=torch.uint8)) for size in sizes]
    assert ways == [1, 1, 2, 2, custom.LIBRARY, custom.LIBRARY]
