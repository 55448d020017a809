"""Finds out whether a model takes images, and reads the settings of its processor."""

from typing import Any

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.layers.vision import Vision
from vllm_rocm.loading.config_class import given_overrides, wrapper_of
from vllm_rocm.models.vision.registry import VISIONS
from vllm_rocm.option_values import image_limit
from vllm_rocm.text_files import read_json
from vllm_rocm.weights import files

TEXT_ALONE = "With language_model_only it serves text alone."


def load_vision(args: EngineArgs, hf: Any, context: int, is_fallback: bool) -> Vision | str:
    """Or else, why it takes none. `hf` is the text model's config, with its overrides."""
    values = files.read_if_present(args, "config.json")
    if (family := VISIONS.get(wrapper_of(values))) is None:
        return "This model takes only text" + " here" * ("vision_config" in values)
    if args.language_model_only or not image_limit(args.limit_mm_per_prompt):
        return "language_model_only or limit_mm_per_prompt has turned images off"
    if is_fallback or args.skip_tokenizer_init:
        return "Images need a tokenizer, and do not go with model_impl=transformers"
    if (settings := _processor_settings(args)) is None or not values.get("vision_config"):
        return "This checkpoint has no preprocessor_config.json or no tower, so it takes only text"
    values["vision_config"] |= given_overrides(args).get("vision_config", {})
    try:
        config = family.config_of(values)
        if sections := hf.rope_parameters.get("mrope_section"):
            config.text_config.rope_parameters["mrope_section"] = sections
        vision = family(config, settings, args.mm_processor_kwargs or {}, context)
        vision.most_tokens(vision.options)
    except Exception as error:  # transformers has kinds of its own
        raise ValueError(f"The model cannot take images: {error}. {TEXT_ALONE}") from error
    return vision


def _processor_settings(args: EngineArgs) -> dict[str, Any] | None:
    """Newer checkpoints keep them within the file of the whole processor."""
    whole = files.read_if_present(args, "processor_config.json")
    if (own := whole.pop("image_processor", None)) is None:
        if (path := files.find(args, "preprocessor_config.json")) is None:
            return None
        own = read_json(path)
    return {name: value for name, value in own.items() if name != "auto_map"}
