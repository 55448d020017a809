"""Programs that read the same data belong on one chiplet, whose L2 then fetches it once."""

import triton
import triton.language as tl


@triton.jit
def renumbered(program: tl.tensor, programs: tl.tensor, CHIPLETS: tl.constexpr) -> tl.tensor:
    """The card deals programs to its chiplets in turn. In the new numbers each has one run."""
    if CHIPLETS > 1:
        chiplet, turn = program % CHIPLETS, program // CHIPLETS
        program = chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS) + turn
    return program
