"""Images on every way in, against transformers on a tiny checkpoint."""

import asyncio
import base64
import http.client
import io
import json
import os
import shutil

import anthropic
import openai
import pytest
from PIL import Image

from tests.support.batches import request, results_in
from tests.support.engines import greedy, start
from tests.support.image_files import data_url, image_site, noise, saved
from tests.support.servers import SMALL, serving, wait_until
from tests.support.tiny_models import edit_json
from tests.support.vision import MODELS, oracle_inputs, oracle_logprobs, write_vision_model
from vllm_rocm import EngineArgs
from vllm_rocm.entrypoints.batch.provenance import changes, provenance_of
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.ray_data import LLMPredictor
from vllm_rocm.entrypoints.server.service import ServiceOptions

pytestmark = pytest.mark.xdist_group("images")
CHAT, NAME, TOKENS = "/v1/chat/completions", "qwen3-vl", 6
MARK, QUESTION = MODELS[NAME].placeholder, {"type": "text", "text": "What?"}
PROMPT = f"[user] {MARK}What?[assistant] "
PNG, OTHER = saved(noise()), saved(noise(seed=1))
SMALLER = {"max_pixels": 256}


def chat(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, QUESTION]}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("seeing")), write_vision_model(folder, NAME)


@pytest.fixture(scope="module")
def folder(checkpoint):
    (checkpoint[0] / "photo.png").write_bytes(PNG)
    return checkpoint[0]


@pytest.fixture(scope="module")
def llm(folder):
    return start(folder, allowed_local_media_path=str(folder))


@pytest.fixture(scope="module")
def expected(checkpoint, llm):
    """The prompt's ids and the answer's text, for `chat` of `PNG`."""
    (folder, model), tokenizer, made = checkpoint, llm.get_tokenizer(), []
    inputs = oracle_inputs(folder, NAME, PROMPT, [noise()])
    for _ in range(TOKENS):
        made.append(int(oracle_logprobs(model, inputs, made)[-1].argmax()))
    text = tokenizer.decode(made).rstrip("\ufffd")  # a reply never ends in half a character
    return inputs["input_ids"][0].tolist(), text


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--allowed-media-domains=127.0.0.1", f"--allowed-local-media-path={folder}"]
    flags += ["--limit-mm-per-prompt.image=2", "--served-model-name=tiny"]
    with serving(folder, folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def site():
    with image_site() as running:
        yield running


def complete(server, messages, **more):
    return server.client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_tokens=TOKENS, extra_body=more
    )


def test_openais_client_gets_transformers_answer(server, folder, site, expected):
    ids, text = expected
    for url in (data_url(PNG), (folder / "photo.png").as_uri(), f"{site.url}/to?/photo"):
        reply = complete(server, chat(url))
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, len(ids))
    assert complete(server, chat(data_url(OTHER))).choices[0].message.content != text
    assert complete(server, chat(url), mm_processor_kwargs=SMALLER).usage.prompt_tokens < len(ids)
    assert server.post("/tokenize", messages=chat(url))["tokens"] == ids
    parts = [{"type": "input_image", "image_url": url}, QUESTION | {"type": "input_text"}]
    response = server.client.responses.create(
        model="tiny",
        input=[{"role": "user", "content": parts}],
        temperature=0,
        max_output_tokens=TOKENS,
    )
    assert (response.output_text, response.usage.input_tokens) == (text, len(ids))


def test_anthropics_client_gets_it_too_and_may_bring_screenshots(server, expected):
    (ids, text), client = expected, server.anthropic.messages
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    image = {"type": "image", "source": source}
    body = {"model": "tiny", "messages": [{"role": "user", "content": [image, QUESTION]}]}
    with client.stream(**body, max_tokens=TOKENS, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text() == text
    assert client.count_tokens(**body).input_tokens == len(ids)

    def count(*blocks):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [QUESTION, *blocks]}
        more = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        usage = client.create(model="tiny", messages=body["messages"] + more, max_tokens=1).usage
        return usage.input_tokens + usage.cache_read_input_tokens

    assert count(image) - count() == 2 + 15  # its frame, and 40 x 24 pixels in squares of 8
    with pytest.raises(anthropic.BadRequestError, match="Image 1: The file is damaged"):
        count(image | {"source": source | {"data": "AAAA"}})


def test_a_body_has_room_for_a_large_file(server, expected):
    reply = complete(server, chat(data_url(PNG + bytes(23 * 2**20))))
    assert reply.choices[0].message.content == expected[1]


def test_a_refusal_comes_before_any_download(server, site):
    refusals = {
        "limit_mm_per_prompt is 2": {"messages": chat(*[site.url] * 3)},
        "truncate_prompt_tokens": {"messages": chat(site.url), "truncate_prompt_tokens": 9},
        "video_url": {
            "messages": [*chat(site.url), {"role": "user", "content": [{"video_url": 1}]}]
        },
    }
    for words, body in refusals.items():
        assert words in server.post(CHAT, 400, **body)["error"]["message"]
    assert site.asked == []
    with pytest.raises(openai.BadRequestError, match="cut short"):
        complete(server, chat(data_url(PNG[:999])))


def test_a_completion_does_not_pass_over_an_image(server):
    body = {"prompt": MARK, "multi_modal_data": {"image": data_url(PNG)}}
    assert "multi_modal_data" in server.post("/v1/completions", 400, **body)["error"]["message"]


def test_a_text_model_says_that_it_takes_no_images(tiny, site):
    blind = start(tiny, allowed_media_domains=["127.0.0.1"])
    with pytest.raises(ValueError, match="The prompt has an image"):
        blind.chat(chat(site.url))
    assert site.asked == []


def test_slow_urls_hold_up_nobody_and_end_with_their_clients(server, site, expected):
    count, waiting = os.cpu_count() + 5, []  # more than the event loop has threads
    for at in range(min(count, 40)):
        body = {"messages": chat(f"{site.url}/stalls"), "padding": " " * (2**17 * (at % 2))}
        waiting.append(each := http.client.HTTPConnection(server.url.removeprefix("http://")))
        each.request("POST", CHAT, json.dumps(body), {"Authorization": "Bearer key"})
    wait_until(lambda: len(site.asked) == len(waiting), 20)
    for url in (site.url, data_url(PNG + bytes(2**17))):
        assert complete(server, chat(url)).choices[0].message.content == expected[1]
    assert not site.left.is_set()
    for each in waiting:
        each.close()
    assert site.left.wait(15)


def test_a_batch_fails_only_the_line_with_a_bad_image(folder, tmp_path, expected):
    urls = {"good": data_url(PNG), "bad": data_url(PNG[:999])}
    settings = {"temperature": 0, "max_tokens": TOKENS}
    lines = (request(name, CHAT, messages=chat(url), **settings) for name, url in urls.items())
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    main(["run-batch", str(folder), "-i", str(source), "-o", str(tmp_path / "out.jsonl"), *SMALL])
    results = {each["custom_id"]: each for each in results_in(tmp_path / "out.jsonl")}
    assert results["good"]["response"]["body"]["choices"][0]["message"]["content"] == expected[1]
    assert "cut short" in results["bad"]["error"]["message"]


def test_a_batch_does_not_resume_with_another_image_processor(folder, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "m") / "preprocessor_config.json", **SMALLER)
    made_with = (provenance_of(EngineArgs(m), ServiceOptions(())) for m in (folder, tmp_path / "m"))
    assert changes(*made_with) == "preprocessor_config"


def test_offline_chats_take_objects_and_urls(llm, folder, expected):
    parts = [{"type": "image_pil", "image_pil": noise()}, {"type": "image", "image": PNG}]
    parts.append({"type": "image", "path": folder / "photo.png"})
    chats = [[{"role": "user", "content": [part, QUESTION]}] for part in parts]
    plain, *outputs = llm.chat([chat(), *chats, chat(data_url(PNG))], greedy(TOKENS))
    assert [(each.prompt_token_ids, each.outputs[0].text) for each in outputs] == [expected] * 4
    (smaller,) = llm.chat(chats[0], greedy(1), mm_processor_kwargs=SMALLER)
    assert len(plain.prompt_token_ids) < len(smaller.prompt_token_ids) < len(expected[0])
    with pytest.raises(ValueError, match="Prompt 1: The image's file is not inside"):
        llm.chat([chat(), chat((folder.parent / "other.png").as_uri())])


def prompt_of(image, **more):
    return {"prompt": PROMPT, "multi_modal_data": {"image": image}, **more}


def test_generate_keeps_order_and_lets_a_prompts_own_options_win(llm, expected):
    prompts = [prompt_of(PNG), "a", prompt_of(PNG, mm_processor_kwargs={"max_pixels": 4096})]
    smaller, plain, own = llm.generate(prompts, greedy(TOKENS), mm_processor_kwargs=SMALLER)
    assert (own.prompt_token_ids, own.outputs[0].text) == expected
    assert (plain.prompt, len(smaller.prompt_token_ids) < len(expected[0])) == ("a", True)
    with pytest.raises(ValueError, match=r"Prompt 3: .*cut short"):
        llm.generate([*prompts, prompt_of(PNG[:999])])
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_generator_of_opened_files_keeps_few_of_them_open(llm, folder):
    counts = []

    def prompts():
        for _ in range(200):
            counts.append(len(os.listdir("/proc/self/fd")))
            yield prompt_of(Image.open(folder / "photo.png"))

    assert len(llm.generate(prompts(), greedy(1))) == 200
    assert max(counts) - counts[0] < 100


def test_the_async_engine_and_rows_of_ray_data_take_images(folder, expected, monkeypatch):
    monkeypatch.setattr("vllm_rocm.entrypoints.ray_data.start_replica", lambda start: start())
    options = {"dtype": "float32", "num_gpu_blocks_override": 64, "max_num_seqs": 4}
    predictor = LLMPredictor(str(folder), greedy(TOKENS), **options)

    async def run():
        prompt = prompt_of(Image.open(io.BytesIO(PNG)))
        outputs = [each async for each in engine.generate(prompt, greedy(TOKENS), "a")]
        rows = await anext(predictor({"messages": [chat(data_url(PNG)), chat("data:,")]}))
        return outputs[-1], rows

    engine = predictor._engine
    try:
        output, rows = asyncio.run(run())
    finally:
        engine.shutdown()
    assert (output.prompt_token_ids, output.outputs[0].text) == expected
    assert not engine._client.image_prompts._processed.cache_info().currsize  # nor pixels here
    assert rows["generated_text"] == [expected[1], ""]
    assert "data URL" in rows["error"][1]
