"""SmolVLM-256M from an image to the first token, in turn with llama.cpp and transformers, and its memory.

    python benchmarks/images.py speed    needs the `compare` extra, with llama.cpp's image library
    python benchmarks/images.py memory   needs Linux

llamacore and llama.cpp read the same F16 files, and transformers computes in float32.
"""

import argparse
import ctypes
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from files import FOLDER
from PIL import Image, ImageDraw

import llamacore
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL, MMPROJ = FOLDER / "smolvlm.gguf", FOLDER / "mmproj-smolvlm.gguf"
QUESTION = "What is written here?"
PROMPT = f"<|im_start|>User:{{}}{QUESTION}<end_of_utterance>\nAssistant:"
TILE_ROWS = 64

Engine = Callable[..., int]  # takes images to the first token, and returns the prompt's length


def picture(size: tuple[int, int], index: int) -> Image.Image:
    image = Image.new("RGB", size, (255, 255, 255 - index))  # so that no tile is cached
    ImageDraw.Draw(image).text((20, 20), "HARBOR " * 3, "black", font_size=60)
    return image


def ours(threads: int, mmproj: Path = MMPROJ) -> Engine:
    model = llamacore.Model(MODEL, mmproj=mmproj, threads=threads, progress=False)

    def run(*images: Image.Image) -> int:
        parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": QUESTION}]
        return model.generate([{"role": "user", "content": parts}], max_tokens=1).usage.prompt_tokens

    return run


def llama_cpp(threads: int, flash: bool) -> Engine:
    import llama_cpp as lc
    from llama_cpp import mtmd_cpp as mtmd
    from peer import BATCH, PeerModel

    model, params = PeerModel(MODEL), mtmd.mtmd_context_params_default()
    mtmd.mtmd_helper_log_set(lc._logger.llama_log_callback, None)
    params.n_threads, params.flash_attn_type, params.use_gpu = threads, flash, False
    encoder = mtmd.mtmd_init_from_file(bytes(MMPROJ), model.handle, params)
    context = model.context(threads, n_ctx=BATCH, n_batch=BATCH, flash_attn_type=flash)
    text = PROMPT.format(mtmd.mtmd_default_marker().decode()).encode()

    def run(image: Image.Image) -> int:
        lc.llama_memory_clear(lc.llama_get_memory(context), False)
        pixels = (ctypes.c_uint8 * (3 * image.width * image.height)).from_buffer_copy(image.tobytes())
        bitmap, chunks = mtmd.mtmd_bitmap_init(*image.size, pixels), mtmd.mtmd_input_chunks_init()
        prompt, length = mtmd.mtmd_input_text(text, len(text), False, True), lc.llama_pos()
        failed = mtmd.mtmd_tokenize(
            encoder, chunks, ctypes.byref(prompt), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1
        ) or mtmd.mtmd_helper_eval_chunks(encoder, context, chunks, 0, 0, BATCH, True, ctypes.byref(length))
        lc.llama_synchronize(context)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise RuntimeError("llama.cpp cannot evaluate the prompt")
        return length.value

    return run


def transformers(threads: int) -> Engine:
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    torch.set_num_threads(threads)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
    images = Idefics3ImageProcessorPil.from_pretrained(NAME)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(NAME), TILE_ROWS)

    def run(image: Image.Image) -> int:
        inputs = processor(text=PROMPT.format("<image>"), images=[image], return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1).shape[1] - 1

    return run


def speed(args: argparse.Namespace) -> None:
    """llamacore's first round also loads its encoder."""
    engines = {
        "llamacore": ours(args.threads),
        "llama.cpp": llama_cpp(args.threads, args.flash),
        "transformers": transformers(args.threads),
    }
    times: dict[str, list[float]] = {name: [] for name in engines}
    lengths = {}
    for index in range(args.rounds):
        image = picture(tuple(args.size), index)
        for name, run in engines.items():
            start = time.perf_counter()
            lengths[name] = run(image)
            times[name].append(time.perf_counter() - start)
            print(f"round {index + 1}, {name}: {times[name][-1]:.1f} s", file=sys.stderr)
        if max(lengths.values()) - min(lengths.values()) >= TILE_ROWS:
            raise SystemExit(f"the engines cut this image into different numbers of tiles: {lengths}")

    print("| engine | prompt tokens | seconds | llamacore's share of that |")
    print("| --- | --: | --: | --: |")
    for name, seconds in times.items():
        share = median(a / b for a, b in zip(times["llamacore"], seconds, strict=True))
        print(f"| {name} | {lengths[name]} | {median(seconds):.1f} | {share:.2f} |")


def peak_megabytes(threads: int, mmproj: Path, size: tuple[int, int], count: int) -> float:
    ours(threads, mmproj)(*(picture(size, index) for index in range(count)))
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def memory(args: argparse.Namespace) -> None:
    """Each prompt gets a new process. An image is one tile here, so that many take little time."""
    keys, tensors = read_model(MMPROJ)
    keys["clip.vision.preproc_image_size"] = keys["clip.vision.image_size"]
    write_gguf(mmproj := FOLDER / "smolvlm-one-tile.gguf", keys, tensors)
    print("| images | peak resident MB | MB for each further image |\n| --: | --: | --: |")
    before = None
    for count in sorted(set(args.images)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_megabytes, (args.threads, mmproj, tuple(args.size), count))
        slope = f"{(peak - before[1]) / (count - before[0]):.1f}" if before else ""
        print(f"| {count} | {peak:.0f} | {slope} |", flush=True)
        before = count, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--no-flash", dest="flash", action="store_false", help="llama.cpp's other attention")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 160), help="of an image, in pixels")
    parser.add_argument(
        "--images", type=int, nargs="+", default=(4, 8, 16, 32), help="in a prompt, for memory"
    )
    args = parser.parse_args()
    if not (MODEL.exists() and MMPROJ.exists()):
        FOLDER.mkdir(parents=True, exist_ok=True)
        llamacore.convert(NAME, MODEL, mmproj=MMPROJ)
    {"speed": speed, "memory": memory}[args.what](args)


if __name__ == "__main__":
    main()
