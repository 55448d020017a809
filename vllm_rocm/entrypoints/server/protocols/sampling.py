"""The fields of a body that say how to generate."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.sampling_params import RequestOutputKind, StructuredOutputsParams

MAX_CHOICES = 128  # n, best_of and the beam width
_PASSED_ON = (
    *("n", "best_of", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "bad_words"),
    *("min_tokens", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("allowed_token_ids", "prompt_logprobs", "use_beam_search", "early_stopping"),
    *("skip_reading_prefix_cache", "detokenize", "spaces_between_special_tokens"),
    # These would change the result, so SamplingParams refuses them by name.
    *("logits_processors", "logprob_token_ids", "thinking_token_budget"),
    *("repetition_detection", "watermarking"),
)
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")  # older: guided_json


def sampling_options(body: Json, defaults: Mapping[str, Any]) -> Json:
    """The keywords of a `SamplingParams`. `defaults` are the model's."""
    options = {name: body[name] for name in _PASSED_ON if name in body}
    if options.get("stop") == "":  # some clients' way of saying none
        del options["stop"]
    for name in ("n", "best_of"):
        checks.integer(name, body.get(name, 1), 1, MAX_CHOICES)
    if flag(body, "use_beam_search"):
        options["length_penalty"] = body.get("length_penalty")
        defaults = {"max_tokens": defaults.get("max_tokens")}  # a search takes no penalties
    kind = RequestOutputKind.DELTA if flag(body, "stream") else RequestOutputKind.FINAL_ONLY
    return {**defaults, **options, "output_kind": kind, "structured_outputs": _constraint(body)}


def _constraint(body: Json) -> StructuredOutputsParams | None:
    fields = without_nulls("structured_outputs", body.get("structured_outputs", {}))
    fields |= without_nulls("guided_decoding", body.get("guided_decoding", {}))
    fields |= {name: body[f"guided_{name}"] for name in _GUIDED if f"guided_{name}" in body}
    wanted = without_nulls("response_format", body.get("response_format", {"type": "text"}))
    kind = wanted.get("type")
    checks.one_of("The type of response_format", kind, ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        described = without_nulls("response_format's json_schema", wanted.get("json_schema"))
        fields["json"] = described.get("schema", {"type": "object"})
    elif kind == "json_object" and "json" not in fields:
        fields["json_object"] = True
    return StructuredOutputsParams(**fields) if fields else None
