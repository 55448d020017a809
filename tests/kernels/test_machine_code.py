"""Finding the loops of a listing, on which every count for an AMD card rests."""

import pytest

from benchmarks.counts.machine_code import MachineCode

STRAIGHT = """
0 <L0>:
  v_add_f32 v0, v0, v1
0 <L1>:
  global_load_b128 v[4:7], v2, s[0:1]
  v_mul_f32 v0, v0, v4
  s_cbranch_scc1 L1
  s_cbranch_scc1 L0
  s_endpgm
"""
# A masked load makes the compiler enter the inner loop in its middle.
ROTATED = """
0 <L0>:
  v_add_f32 v0, v0, v1
  s_branch L2
0 <L1>:
  v_mul_f32 v0, v0, v4
  s_cbranch_scc0 L3
0 <L2>:
  s_cbranch_execz L1
  global_load_b128 v[4:7], v2, s[0:1]
  s_branch L1
0 <L3>:
  s_cbranch_scc1 L0
  s_endpgm
"""


@pytest.mark.parametrize("listing", [STRAIGHT, ROTATED], ids=["straight", "rotated"])
@pytest.mark.parametrize("turns", [1, 4])
def test_an_inner_loop_counts_for_each_of_its_turns(listing, turns):
    loop = MachineCode({}, listing, 0).loop_with(turns)
    assert (loop.vector_instructions, loop.wide_bytes) == (1 + turns, 16 * turns)
