"""Programs that read the same data belong on one chiplet, whose L2 then fetches it once."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)


@triton.jit
def renumbered(program: tl.tensor, programs: tl.tensor, CHIPLETS: tl.constexpr) -> tl.tensor:
    """The card deals programs to its chiplets in turn. In the new numbers each has one run."""
    if CHIPLETS > 1:
        chiplet, turn = program % CHIPLETS, program // CHIPLETS
        program = chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS) + turn
    return program


@triton.jit
def banded(
    tokens: tl.tensor, TOKENS: tl.constexpr, columns: tl.tensor, CHIPLETS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and column of tiles. A band of rows runs together, and shares weights.

    Each band is dealt to all chiplets, column by column, so empty rows leave none of them idle.
    """
    per_band = _BAND * columns
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * _BAND, _BAND)
    within = renumbered(within, height * columns, CHIPLETS)
    return band * _BAND + within % height, within // height
