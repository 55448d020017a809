import pytest
import torch

from vllm_rocm.kernels.arguments import encode_settings
from vllm_rocm.plan import Admission, Plan, Sampling
from vllm_rocm.worker.slot_tables import SlotTables


@pytest.mark.parametrize("length", [3, 5000])  # long prompts are copied on their own
def test_a_plan_lands_in_its_slots_and_nowhere_else(length):
    tables, prompt = (
        SlotTables(3, 6000, 16, torch.device("cpu"), tables=2),
        list(range(1, length + 1)),
    )
    sampling = Sampling(temperature=0.5, seed=2**64 - 1)
    tables.apply(
        Plan(
            admissions=[Admission(1, prompt, length, 2, sampling)],
            new_pages=[(1, 0, 0, [4, 5]), (2, 0, 1, [6]), (1, 1, 1, [7])],
        )
    )
    assert [row[row != 0].tolist() for row in tables.tokens] == [[], prompt, [], []]
    assert tables.tokens[1, 0] == 1
    assert tables.pages[:, 1:3, :2].tolist() == [[[4, 5], [0, 6]], [[0, 7], [0, 0]]]
    assert tables.pages[0].tolist() == tables.first_table_on_host.tolist()
    assert tables.settings[1].tolist() == encode_settings(sampling).tolist()
    assert (tables.prompt_lens[1], tables.computed[1]) == (length, 2)
