"""Two replicas of a model over a Ray dataset. With GPUs, each takes one."""

from vllm_rocm import SamplingParams
from vllm_rocm.entrypoints.ray_data import LLMPredictor, connect

connect()  # first, for Ray refuses to be imported under ROCR_VISIBLE_DEVICES alone
import ray  # noqa: E402

rows = ray.data.from_items([{"prompt": f"{n} plus {n} is"} for n in range(64)])
rows = rows.map_batches(
    LLMPredictor,
    fn_constructor_kwargs={
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sampling_params": SamplingParams(temperature=0, max_tokens=8),
    },
    compute=ray.data.ActorPoolStrategy(size=2),
    num_gpus=1 if "GPU" in ray.cluster_resources() else 0,  # times tensor_parallel_size
    batch_size=32,
    batch_format="pyarrow",
    max_task_retries=3,
)
for row in rows.take_all()[:4]:
    print(repr(row["prompt"] + row["generated_text"]))
