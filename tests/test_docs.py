"""The reference pages name everything that is public."""

from dataclasses import fields

import vllm_rocm
from scripts.write_options_page import PAGE, page
from vllm_rocm import LLM, LLMEngine, SamplingParams


def test_the_options_page_is_current():
    assert PAGE.read_text() == page(), "run scripts/write_options_page.py"


def test_the_api_page_names_every_public_name():
    text = PAGE.with_name("api.md").read_text()
    methods = [name for cls in (LLM, LLMEngine) for name in vars(cls) if not name.startswith("_")]
    names = [*vllm_rocm.__all__, *methods, *(field.name for field in fields(SamplingParams))]
    assert [name for name in names if name not in text] == []
