"""A tiny model that writes scripted replies. Each of its tokens decides the next."""

import torch
import transformers

from tests.support.tiny_models import EOS, VOCAB_SIZE, build_model, byte_level_tokenizer

# The prompt ends with a cue: the last word of the last message, or `answer` after a tool's result.
TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}[offer] {{ tool.function | tojson }}
{% endfor %}
{%- if reasoning_effort %}[effort] {{ reasoning_effort }}
{% endif %}
{%- if enable_thinking %}[thinking]
{% endif %}
{%- for m in messages %}[{{ m.role }}] {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{{- m.content or '' }}
{%- for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}

{% endfor %}
{%- if add_generation_prompt %}{% set last = messages[-1] -%}
[assistant] @{{ 'answer' if last.role == 'tool' else (last.content or '').split(' ')[-1] }}@
{%- endif %}"""  # noqa: E501
_STATES, _PIECE_CHARACTERS = 192, 7


def _pieces(text, taken):
    """No two tokens may have the same text."""
    while text:
        sizes = range(_PIECE_CHARACTERS, len(text) - _PIECE_CHARACTERS)
        size = next((size for size in sizes if text[:size] not in taken), len(text))
        assert text[:size] not in taken
        taken.add(text[:size])
        yield text[:size]
        text = text[size:]


def write_scripted_model(folder, scripts, template=TEMPLATE, context=4096):
    """After the text `@NAME@` it writes `scripts[NAME]`, and after anything else noise."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template, taken, follows = template, set(tokenizer.get_vocab()), {}
    for name, script in scripts.items():
        tokenizer.add_tokens(pieces := [f"@{name}@", *_pieces(script, taken)])
        ids = tokenizer.convert_tokens_to_ids(pieces)
        follows |= zip(ids, [*ids[1:], EOS], strict=True)
    sizes = {"hidden_size": _STATES, "max_position_embeddings": context}
    model = build_model(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        for token, following in follows.items():
            model.model.embed_tokens.weight[token, token - VOCAB_SIZE] = 1
            model.lm_head.weight[following, token - VOCAB_SIZE] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
