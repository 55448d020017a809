"""Images between the door and the tower: limits, the queue, kept features, graphs and drafts."""

import shutil
import weakref

import pytest
import torch

from tests.models.test_images import Case
from tests.support.draft_head import add_qwen_head
from tests.support.engines import greedy, metric, start, tokens_of, worker_of
from tests.support.fake_graphs import fake_graphs
from tests.support.servers import wait_until
from tests.support.tiny_models import edit_json, edit_weights, write_model
from tests.support.vision import TEXT, picture
from vllm_rocm.engine import image_queue
from vllm_rocm.worker import worker

pytestmark = pytest.mark.xdist_group("image-engine")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("model"), "qwen3.5")


@pytest.fixture(scope="module")
def llm(case):
    return start(case.folder, limit_mm_per_prompt={"image": 3}, max_model_len=150)


@pytest.mark.parametrize(
    ("text", "images", "more", "cause"),
    [
        ("@@", 1, {}, "1 images, but 2 of the mark"),
        ("no mark", 1, {}, "1 images, but 0 of the mark"),
        ("@@@@", 4, {}, "4 images, and limit_mm_per_prompt is 3"),
        ("@@@", 3, {"mm_processor_kwargs": {"min_pixels": 4096}}, "maximum context length is 150"),
        ("@", 1, {"mm_processor_kwargs": {"max_pixels": 10**12}}, "memory is set aside for 64"),
        ("@", 1, {"mm_processor_kwargs": {"max_pixels": "many"}}, "max_pixels"),
        ("@", 1, {"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
        ("@", 1, {"multi_modal_data": {"video": [0]}}, "not video"),
        ("@", 1, {"multi_modal_data": {"audio": (0, 1)}}, "not audio"),
        ("@", 0, {"images": [picture(0)]}, "as multi_modal_data"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(case, llm, text, images, more, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(case.prompt(text, [picture(0)] * images) | more)


def test_the_processors_options_change_the_tokens_and_never_hit_each_others(case, llm):
    prompt = case.prompt("@", [picture(7, 64, 64)])
    found = [
        llm.generate(prompt | {"mm_processor_kwargs": options}, greedy(1), use_tqdm=False)[0]
        for options in (
            {"max_pixels": None},
            {"max_pixels": 1024},
            {"size": {"longest_edge": 2304}},
        )
    ]
    assert [len(each.prompt_token_ids) - 3 for each in found] == [64, 16, 36]
    assert not any(each.num_cached_tokens for each in found)


def test_only_so_many_pixels_are_made_ahead(case, llm, monkeypatch):
    prompts = [case.prompt("@", [picture(seed)]) for seed in range(10, 16)]
    expected = tokens_of(llm, prompts, greedy(4))
    monkeypatch.setattr(image_queue, "MAX_PIXEL_BYTES", 1)
    engine, found, waiting = llm.llm_engine, {}, []
    for at, prompt in enumerate(prompts):
        engine.add_request(str(at), prompt, greedy(4))
    engine.abort_request(["0", "3"])
    while engine.has_unfinished_requests():
        found |= {int(each.request_id): each.outputs[0].token_ids for each in engine.step()}
        assert metric(llm, "num_requests_running") <= 1
        waiting.append(metric(llm, "num_requests_waiting"))
    assert found == {at: expected[at] for at in (1, 2, 4, 5)}
    assert (max(waiting) >= 3, waiting[-1], llm._engine._image_queue._held_bytes) == (True, 0, 0)


def test_a_processor_that_fails_ends_its_request_alone(case, llm, monkeypatch):
    prompts = [case.prompt("@", [picture(20 + at, 32 + 8 * at)]) for at in range(2)]
    made = llm._engine.builder.image_prompts.with_pixels

    def failing(each):
        if each.picture.size[0] == 32:
            raise MemoryError
        return made(each)

    monkeypatch.setattr(llm._engine.builder.image_prompts, "with_pixels", failing)
    failed, fine = (each.outputs[0] for each in llm.generate(prompts, greedy(2), use_tqdm=False))
    assert (failed.finish_reason, fine.finish_reason) == ("error", "length")
    assert "MemoryError" in failed.stop_reason


def test_features_that_made_room_for_others_are_made_again(case, monkeypatch):
    monkeypatch.setattr(worker, "kept_tokens", lambda config: 24)
    llm = start(case.folder, max_num_batched_tokens=9, enable_prefix_caching=False)
    for _ in range(2):
        case.check(llm)
    assert worker_of(llm).runner.images.num_encoded > 10


def test_the_images_of_a_step_share_calls_that_are_no_larger_than_the_largest_image(
    case, monkeypatch
):
    llm, calls = start(case.folder), []
    tower = worker_of(llm).runner.images.tower
    encode = tower.vision.encode
    monkeypatch.setattr(
        tower.vision, "encode", lambda *given: calls.append(encode(*given)) or calls[-1]
    )
    llm.generate(case.prompt("@" * 6, [picture(at) for at in (0, 1, 0, 2, 3, 1)]), greedy(1))
    assert [len(each) for each in calls] == [60, 20]


def test_decoding_after_images_stays_in_graphs(case, monkeypatch):
    if not torch.cuda.is_available():
        fake_graphs(monkeypatch)
    llm = start(case.folder, num_gpu_blocks_override=512)
    before = worker_of(llm).runner.graphs.replays
    case.check(llm, 20)
    assert worker_of(llm).runner.graphs.replays - before >= 19


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_from_a_network_change_nothing(case, method, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    drafts = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        add_qwen_head(folder, "qwen3.5", attention_bias=False)
    else:
        drafts["model"] = str(write_model(tmp_path / "draft", **TEXT))
    case.check(llm := start(folder, speculative_config=drafts, max_num_batched_tokens=11))
    assert metric(llm, "spec_decode_num_drafts") > 0


def test_an_override_of_the_rotary_sections_is_heeded(case):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 1, 0]}
    llm = start(case.folder, hf_overrides={"text_config": {"rope_parameters": rope}})
    assert llm._engine.config.model.vision.axes == [0, 1, 0, 0]


def test_a_checkpoint_that_lacks_a_part_says_what_is_left(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    edit_weights(folder, lambda tensors: [tensors.pop(n) for n in list(tensors) if "visual" in n])
    with pytest.raises(ValueError, match=r"has no tower .* language_model_only"):
        start(folder)
    (folder / "preprocessor_config.json").unlink()
    llm = start(folder)
    assert tokens_of(llm, ["text"], greedy(1))
    with pytest.raises(ValueError, match=r"no preprocessor_config\.json"):
        llm.generate(case.prompts[0])


def test_the_processors_settings_may_stand_in_the_file_of_the_whole(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    edit_json(own := folder / "preprocessor_config.json", image_processor_type="Qwen2VLFast")
    (folder / "processor_config.json").write_text(f'{{"image_processor": {own.read_text()}}}')
    own.unlink()
    case.check(start(folder, num_gpu_blocks_override=512), 2)


def test_a_request_that_is_aborted_in_the_queue_keeps_no_pixels(case):
    engine = (llm := start(case.folder, max_num_seqs=1)).llm_engine
    engine.add_request("running", "a fox", greedy(400))
    engine.add_request("aborted", case.prompts[0], greedy())
    while llm._engine.scheduler.num_elsewhere or not llm._engine.scheduler.running:
        engine.step()
    ((_, waiting),) = llm._engine.scheduler._waiting
    colours = weakref.ref(waiting.request.images[0].pixels["colours"])
    llm._engine.builder.image_prompts._processed.cache_clear()
    del waiting
    engine.abort_request("aborted")
    wait_until(lambda: colours() is None, 5)


def test_images_are_resized_even_if_the_files_leave_that_to_the_caller(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", do_resize=False)
    case.check(start(folder, num_gpu_blocks_override=512), 2)
