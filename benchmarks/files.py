"""The benchmarks' model files, made on first use and kept in a cache folder outside the checkout."""

import os
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import platformdirs

import llamacore

FOLDER = Path(os.environ.get("LLAMACORE_BENCH_MODELS") or platformdirs.user_cache_dir("llamacore-benchmarks"))


def model_file(name: str) -> Path:
    """`135M-Q8_0`, `1.7B-Q4_K_M` and so on are SmolLM2, quantized by llama.cpp. `7B-Q4_0` is random."""
    path = FOLDER / f"{name}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    size, mix = name.split("-")
    draft = path.with_suffix(".draft")
    if name == "7B-Q4_0":
        write_random_7b(draft)
    elif mix == "F16":
        llamacore.convert(f"HuggingFaceTB/SmolLM2-{size}-Instruct", draft)
    else:
        peer_quantize(model_file(f"{size}-F16"), draft, mix)
    return draft.replace(path)


def peer_quantize(source: Path, out: Path, mix: str, imatrix: Path | None = None) -> None:
    """On two threads. Only llama.cpp's program reads an imatrix file; its library is the faster build."""
    if imatrix:
        subprocess.run(
            ["llama-quantize", "--imatrix", imatrix, source, out, mix, "2"], check=True, capture_output=True
        )
        return
    llama_cpp.set_verbose(False)
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = 2
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{mix}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), params):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {mix}")


def write_random_7b(path: Path) -> None:
    """LLaMA 7B's shape with random Q4_0 weights and a Q6_K head, and no vocabulary."""
    width, hidden, vocab, layers, heads = 4096, 11008, 32000, 32, 32
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": layers,
        "attention.head_count": heads,
        "vocab_size": vocab,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    rng = np.random.default_rng(0)
    kinds = gguf.GGMLQuantizationType
    pool = gguf.quantize(rng.standard_normal((vocab, width), np.float32) * 0.02, kinds.Q4_0).ravel()
    shapes = {"token_embd": (vocab, width)}
    for block in (f"blk.{layer}." for layer in range(layers)):
        shapes |= {f"{block}attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
        shapes |= {f"{block}ffn_{name}": (hidden, width) for name in ("gate", "up")}
        shapes[f"{block}ffn_down"] = (width, hidden)
        for name in ("attn", "ffn"):
            writer.add_tensor(f"{block}{name}_norm.weight", np.ones(width, np.float32))
    for name, (rows, cols) in shapes.items():
        writer.add_tensor(
            f"{name}.weight", pool[: rows * cols // 32 * 18].reshape(rows, -1), raw_dtype=kinds.Q4_0
        )
    head = rng.integers(0, 256, (vocab, width // 256, 210), np.uint8)
    head[..., 208:] = np.array([1e-5], np.float16).view(np.uint8)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    writer.add_tensor("output.weight", head.reshape(vocab, -1), raw_dtype=kinds.Q6_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
