import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, assert_passes_its_probe, bound
from vllm_rocm.kernels.slots import StepRows
from vllm_rocm.ops.locate_tokens import LocateTokens
from vllm_rocm.plan import SCRATCH_PAGE, Admission, Plan, Sampling
from vllm_rocm.worker.slot_tables import SlotTables

OPERATION = LocateTokens("float32")


def test_it_passes_its_probe():
    assert_passes_its_probe(OPERATION)


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("moves_on", [False, True])
def test_each_token_gets_its_id_its_position_and_a_place_in_each_table(name, moves_on):
    tables, far = SlotTables(2, 64, 4, torch.device(DEVICE), tables=2), 2**30
    chunk = Admission(0, list(range(100, 110)), 10, 3, Sampling(), shared=4)
    decode = Admission(1, [7, 8], 1, 1, Sampling())
    pages = [(0, 0, 0, [5, 6]), (0, 1, 0, [9, far]), (1, 0, 0, [2]), (1, 1, 0, [3])]
    tables.apply(Plan(admissions=[chunk, decode], new_pages=pages))
    tables.tokens[1, 1] = -1  # it has failed
    columns = [1, 2, 0, 2], [0, 0, 0, 0], np.cumsum([0, 1, 0, 3, 2]).tolist()
    rows = StepRows(*(torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in columns), 6)
    locate = OPERATION.reference if name == "torch" else bound(OPERATION)[0]

    found = locate(tables.computed, tables.views(), rows, moves_on)
    assert found.seq_lens.tolist() == [2, 0, 6, 2]
    assert found.positions.tolist() == [1, 3, 4, 5, 0, 1]
    assert found.token_ids.tolist() == [0, 103, 104, 105, 0, 0]
    assert found.rotary_lens.tolist() == [1, 10, 10, 10, 0, 0]
    scratch = 4 * SCRATCH_PAGE
    assert found.places.tolist() == [
        [9, scratch + 3, 24, 25, scratch, scratch + 1],
        [13, scratch + 3, 4 * far, 4 * far + 1, scratch, scratch + 1],
    ]
    assert tables.computed.tolist() == ([6, 2, 0] if moves_on else [3, 1, 0])
