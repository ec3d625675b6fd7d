"""The time from an image to the first token with SmolVLM-256M, in turn with transformers in float32.

    python benchmarks/images.py

Needs the `compare` extra, and idle cores. With one thread, the processor time holds on a busy machine too.
"""

import argparse
import time
from statistics import median

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import llamacore

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is written here?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    peer = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
    images = Idefics3ImageProcessorPil.from_pretrained(NAME)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(NAME), 64)
    model = llamacore.Model(NAME, threads=args.threads, device="cpu", progress=False)

    def ours(image: Image.Image) -> None:
        parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        model.generate([{"role": "user", "content": parts}], max_tokens=1)

    def theirs(image: Image.Image) -> None:
        text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
        peer.generate(**processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=1)

    times: dict[str, list[tuple[float, float]]] = {"llamacore": [], "transformers": []}
    for index in range(args.rounds):
        image = Image.new("RGB", tuple(args.size), (255, 255, 255 - index))  # no tile may be cached
        ImageDraw.Draw(image).text((20, 20), "HARBOR " * 3, "black", ImageFont.load_default(60))
        for name, run in (("llamacore", ours), ("transformers", theirs)):
            wall, processor_time = time.perf_counter(), time.process_time()
            run(image)
            times[name].append((time.perf_counter() - wall, time.process_time() - processor_time))

    print("| engine | seconds | processor seconds |\n| --- | --: | --: |")
    for name, pairs in times.items():
        print(f"| {name} | " + " | ".join(f"{median(each):.1f}" for each in zip(*pairs, strict=True)) + " |")


if __name__ == "__main__":
    main()
