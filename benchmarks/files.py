"""The benchmarks' model files, made on first use and kept in a cache folder outside the checkout."""

import os
import subprocess
from pathlib import Path

import gguf
import platformdirs
from shapes import SHAPES, write_random

import llamacore

os.environ["LLAMACORE_GPU"] = "0"  # a benchmark that wants a GPU names it

FOLDER = Path(os.environ.get("LLAMACORE_BENCH_MODELS") or platformdirs.user_cache_dir("llamacore-benchmarks"))
CHECKPOINTS = {"granite-350m": "ibm-granite/granite-4.0-350m"}


def checkpoint_of(model: str) -> str:
    return CHECKPOINTS.get(model, f"HuggingFaceTB/SmolLM2-{model}-Instruct")


def model_file(name: str) -> Path:
    """`135M-Q8_0`, `1.7B-Q4_K_M` and so on are SmolLM2, or one of `CHECKPOINTS`, quantized by llama.cpp.

    One of `SHAPES` with a mix or a format, such as `qwen3-1.7B-Q4_K_M` or `qwen3-8B-IQ3_XXS`, is random.
    """
    path = FOLDER / f"{name}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    size, mix = name.rsplit("-", 1)
    draft = path.with_suffix(".draft")
    if size in SHAPES:
        write_random(draft, size, mix)
    elif mix == "F16":
        llamacore.convert(checkpoint_of(size), draft)
    else:
        peer_quantize(model_file(f"{size}-F16"), draft, mix)
    return draft.replace(path)


def peer_quantize(source: Path, out: Path, mix: str, imatrix: Path | None = None, threads: int = 2) -> None:
    """Only llama.cpp's program reads an imatrix file; its library is the faster build."""
    if imatrix:
        subprocess.run(
            ["llama-quantize", "--imatrix", imatrix, source, out, mix, str(threads)],
            check=True,
            capture_output=True,
        )
        return
    import llama_cpp

    llama_cpp.set_verbose(False)
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = threads
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{mix}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), params):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {mix}")
