"""Ask a small model a few questions, on the GPU if there is one."""

from vllm_rocm import LLM, SamplingParams

QUESTIONS = [
    "What is the capital of France?",
    "Explain in one sentence what a GPU is.",
    "Write a Python function that adds two numbers.",
]

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=96))
for question, output in zip(QUESTIONS, outputs, strict=True):
    print(f"\n> {question}\n{output.outputs[0].text}")
