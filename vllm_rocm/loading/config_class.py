"""Turns the values of config.json into transformers' config of a causal LM or an encoder."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from vllm_rocm import checks
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.logger import warn_once
from vllm_rocm.models.family import Model
from vllm_rocm.models.registry import FAMILIES, WRAPPERS
from vllm_rocm.models.vision.registry import VISIONS
from vllm_rocm.weights import files
from vllm_rocm.weights.repository import hub_options

_ARCHITECTURES = {  # by model type
    **MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ernie4_5_vl_moe_text": "Ernie4_5_VLMoeForConditionalGeneration",
}
_ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
_OF_THE_WHOLE = (
    *("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"),
    *files.QUANTIZATION_KEYS,
)


def build_config(args: EngineArgs, values: dict[str, Any]) -> Any:
    """From the overridden values, so that transformers derives the rest from them."""
    values = PreTrainedConfig._decode_special_floats(values)  # noqa: SLF001
    older = {name: v for name in ("rope_scaling", "rope_theta") if (v := getattr(args, name))}
    overrides = {**older, **given_overrides(args)}
    wrapper = _named(overrides) if _named(overrides) in WRAPPERS else wrapper_of(values)
    if wrapper:
        values = VISIONS[wrapper].text_values(values) if wrapper in VISIONS else values
        values, overrides = _of_text_model(values, WRAPPERS[wrapper]), _flattened(overrides)
    layer_ropes = _take_layer_ropes(overrides)
    values = _overridden(values, overrides)
    if values.get("model_type") == "kimi_k2":  # which transformers lacks
        values["model_type"] = "deepseek_v3"
    is_forced = bool(_named(overrides))
    architecture, model_type = _architecture_and_type(values, args.model_impl, is_forced)
    config_class = CONFIG_MAPPING[model_type]
    for names in config_class.attribute_map.items():  # the file may have a key's other name
        if len(given := overrides.keys() & names) == 1:
            values |= dict.fromkeys(values.keys() & names, values[given.pop()])
    own_class = (values.get("auto_map") or {}).get("AutoConfig")
    is_known = values.get("model_type") in CONFIG_MAPPING
    if own_class and args.trust_remote_code and not (is_known and _is_lost(args, own_class)):
        options = hub_options(args, args.revision)
        own = get_class_from_dynamic_module(own_class, args.model, **options)(**values)
        # Only its values go on, since the other ranks cannot import the class.
        names = (field.name for field in fields(config_class) if hasattr(own, field.name))
        values = own.to_dict() | {name: getattr(own, name) for name in names}
    elif own_class and not is_known:
        raise ValueError(f"Its class {own_class} is the model's own code. Set trust_remote_code.")
    elif is_known:
        config_class = CONFIG_MAPPING[values["model_type"]]
    else:
        raise checks.invalid("model_type", model_type, values.get("model_type"))
    values.pop("model_type", None)
    if (values.get("rope_scaling") or {}).get("type") == "su":  # transformers 5.17 misreads it
        values["rope_scaling"] = values["rope_scaling"] | {"type": "longrope"}
    values["architectures"] = [architecture]
    if architecture in FAMILIES:
        FAMILIES[architecture].respell(values)
    if layer_ropes:  # the class knows what each kind has, where the file has another form or none
        values["rope_parameters"] = _with_layer_ropes(config_class(**values), layer_ropes)
        values.pop("rope_scaling", None)
    return config_class(**values)


def given_overrides(args: EngineArgs) -> Mapping[str, Any]:
    """A function is applied later, to the finished config."""
    return args.hf_overrides if isinstance(args.hf_overrides, Mapping) else {}


def _named(values: Mapping[str, Any]) -> str:
    names = checks.items("architectures", values.get("architectures") or [""])
    return checks.text("architectures[0]", names[0])


def named_architecture(args: EngineArgs, values: dict[str, Any]) -> str:
    """With the head that it was saved with, of which the family's name says nothing."""
    return _named(given_overrides(args)) or _named(values)


def wrapper_of(values: dict[str, Any]) -> str:
    """Its architecture. Empty unless it is a wrapper, whose file may name its text model."""
    if (named := _named(values)) in ("", *FAMILIES.keys() - WRAPPERS):
        named = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(values.get("model_type", ""), "")
    return named if named in WRAPPERS else ""


def _of_text_model(values: dict[str, Any], usual_type: str) -> dict[str, Any]:
    """With what the wrapper's level says of the whole checkpoint."""
    if not isinstance(text := values.get("text_config"), dict):
        raise checks.invalid("text_config", "an object", text)
    outer = {name: values[name] for name in _OF_THE_WHOLE if values.get(name) is not None}
    if text.get("tie_word_embeddings"):  # a head that is stored still wins
        outer.pop("tie_word_embeddings", None)
    if usual_type == "minimax_m3_vl_text":  # its makers' class saves it as minimax_m2 or mixtral
        text = text | {"model_type": usual_type}
    return text | outer | {"model_type": text.get("model_type") or usual_type, "architectures": []}


def _flattened(overrides: dict[str, Any]) -> dict[str, Any]:
    """Those for a text model may stand at either level."""
    of_the_wrapper = ("text_config", "vision_config", "architectures")
    outer = {k: v for k, v in overrides.items() if k not in of_the_wrapper}
    return outer | dict(overrides.get("text_config") or {})


def _is_lost(args: EngineArgs, own_class: str) -> bool:
    """Fine-tunes often keep the auto_map of their base, but not its code."""
    module = own_class.rpartition(".")[0] + ".py"
    if "--" in module or files.find(args, module):  # the dashes follow another repository's name
        return False
    warn_once(f"{args.model} lacks {module}, so transformers' own config class is used")
    return True


def _architecture_and_type(
    values: dict[str, Any], model_impl: str, is_forced: bool
) -> tuple[str, str]:
    """transformers goes by the type, so the name may be off."""
    types = {name: kind for kind, name in _ARCHITECTURES.items()}
    kind: Any = values.get("model_type")
    named, usual = _named(values), _ARCHITECTURES.get(kind)
    bare = str(MODEL_MAPPING_NAMES.get(kind))
    if FAMILIES.get(bare, Model).IS_ENCODER:
        # The name may be that of a like encoder, whose tensors are named the same.
        like = [name for name, family in FAMILIES.items() if family is FAMILIES[bare]]
        names = [name.removesuffix("Model") + head for name in like for head in _ENCODER_HEADS]
        may_decode = model_impl == "transformers" or values.get("is_decoder")
        if named in names or not (named or may_decode):
            return bare, kind
    if named in FAMILIES:
        if is_forced or usual is None or FAMILIES.get(usual) is FAMILIES[named]:
            return named, types.get(named, kind)
        warn_once(f"config.json names {named}, but its model_type is {kind}. It runs as {usual}.")
        named = usual
    classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(kind)
    is_usual = named in ("", bare, classifier) or named.lower() == str(usual).lower()
    if is_usual and usual in FAMILIES:
        return usual, kind
    if usual is None or (named or usual).lower() != usual.lower():
        why = f"transformers has no causal LM of that name for the model type {kind}"
    elif model_impl == "vllm":
        why = "model_impl=vllm rules out transformers' code"
    else:
        return usual, kind
    raise ValueError(
        f"The architecture {named or usual} is not supported, and {why}. "
        f"The engine's own are: {', '.join(FAMILIES)}"
    )


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides may spell RoPE or the type one way and the file the other. They still win."""
    merged = {**values, **overrides}
    if "torch_dtype" in overrides:
        merged["dtype"] = merged.pop("torch_dtype")
    for name in ("layer_types", "mlp_layer_types"):
        if "num_hidden_layers" in overrides and merged.get(name):
            merged[name] = merged[name][: overrides["num_hidden_layers"]]
    if not any(name in overrides for name in (*_ROPE_SPELLINGS, "rope_theta")):
        return merged
    stored: Any = next((values[name] for name in _ROPE_SPELLINGS if values.get(name)), {})
    rope = dict(next((overrides[n] or {} for n in _ROPE_SPELLINGS if n in overrides), stored))
    merged.pop("rope_scaling", None)
    if kinds := layer_kinds(rope):
        raise ValueError(f"Set rope_theta in rope_parameters, under {' or '.join(kinds)}.")
    theta = rope.get("rope_theta") or stored.get("rope_theta") or values.get("rope_theta")
    if theta := overrides.get("rope_theta", theta):
        rope["rope_theta"] = theta
    return merged | {"rope_parameters": rope}


def layer_kinds(rope: Mapping[str, Any] | None) -> list[str]:
    """Those that have a RoPE of their own. Empty if all layers share one."""
    return [kind for kind, each in (rope or {}).items() if isinstance(each, Mapping)]


def _take_layer_ropes(overrides: dict[str, Any]) -> Mapping[str, Any]:
    by_layer = (name for name in _ROPE_SPELLINGS if layer_kinds(overrides.get(name)))
    return overrides.pop(name) if (name := next(by_layer, None)) else {}


def _with_layer_ropes(hf: Any, layer_ropes: Mapping[str, Any]) -> dict[str, Any]:
    """Each key that is given replaces that key of that kind of layer, and the rest stay."""
    rope = dict(getattr(hf, "rope_parameters", None) or {})
    if not (kinds := layer_kinds(rope)):
        raise ValueError("Its layers share one RoPE, so an override cannot name kinds of layers")
    for kind, given in layer_ropes.items():
        checks.one_of("A key of rope_parameters", kind, kinds)
        rope[kind] = rope[kind] | {"rope_type" if k == "type" else k: v for k, v in given.items()}
    return rope
