"""Have a small model describe a picture: the file that you name, or one that is drawn here."""

import sys

from PIL import Image, ImageDraw

from vllm_rocm import LLM, SamplingParams

image = Image.open(sys.argv[1]) if sys.argv[1:] else Image.new("RGB", (512, 256), "white")
if not sys.argv[1:]:
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), "red")
    ImageDraw.Draw(image).rectangle((296, 40, 472, 216), "blue")

llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct")
parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "Describe this."}]
conversation = [{"role": "user", "content": parts}]
(output,) = llm.chat(conversation, SamplingParams(temperature=0, max_tokens=96))
print(output.outputs[0].text.strip())
