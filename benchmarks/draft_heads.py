"""What a draft head gains or costs: tokens a second through `Model.generate`, in turns with plain decoding.

The weights are random, so the text and the heads are constructed. The embeddings of the text's tokens are
large enough to outweigh all that the layers add, and the output matrix maps each to the next. One token in
four has its embedding in the second half of the dimensions. The heads differ in what they do with that half:

    doubting  drops it, so its logits are flat whenever it is wrong
    sure      shifts it, and drafts a decoy with as clear a lead as the right tokens have
    useless   drops both halves

The ids are spread like those of English, so drafting from a part of the vocabulary loses tokens.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from gguf import GGUFValue, GGUFValueType
from shapes import SHAPES, write_random

import llamacore
from llamacore import kernels
from llamacore.formats.reader import read_model
from llamacore.formats.writer import Tensor, write_gguf

PROMPT, LONGEST = 64, 512
LARGE = 50  # beside the layers' results, which are about 1
# The share of WikiText-2's tokens that lie below each id, with SmolLM3's tokenizer.
SHARES = {1024: 0.47, 4096: 0.651, 16384: 0.833, 32768: 0.91, 49152: 0.947, 65536: 0.971, 98304: 0.999}
HEADS = {"doubting": (LARGE, 0), "sure": (LARGE, LARGE), "useless": (0, 0)}  # their scales for the two halves


def text_of(vocab_size: int) -> list[int]:
    """No token comes twice, so prompt lookup finds nothing."""
    text: list[int] = []
    shares = np.random.default_rng(0).random(PROMPT + LONGEST)
    for token in np.interp(shares, [0, *SHARES.values(), 1], [0, *SHARES, vocab_size]).astype(int).tolist():
        text.append(next(each for each in range(token, vocab_size) if each not in text))
    return text


def with_rows(tensor: Tensor, ids: list[int], rows: np.ndarray) -> Tensor:
    new = kernels.quantize(np.float32(rows), tensor.format).view(np.uint8).reshape(len(ids), -1)

    def chunks() -> Iterator[np.ndarray]:
        first = 0
        for chunk in map(np.array, tensor.chunks()):
            inside = [i for i, row in enumerate(ids) if first <= row < first + len(chunk)]
            chunk[np.array(ids)[inside] - first] = new[inside]
            first += len(chunk)
            yield chunk

    return replace(tensor, chunks=chunks)


def write_files(folder: Path, shape: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_random(folder / "random.gguf", shape, vocabulary=True)
    keys, listed = read_model(folder / "random.gguf")
    tensors, architecture = {tensor.name: tensor for tensor in listed}, keys["general.architecture"].value
    (vocab_size, width), layers = tensors["token_embd.weight"].shape, SHAPES[shape]["num_hidden_layers"]
    text, rng = text_of(vocab_size), np.random.default_rng(1)

    kept = np.arange(width) < width // 2
    right = np.concatenate([rng.permutation(np.arange(32) % 4 > 0) for _ in range(len(text) // 32)])
    vectors = rng.standard_normal((len(text), width)) * (right[:, None] == kept)
    shifted = np.r_[: width // 2, np.roll(np.arange(width // 2, width), 1)]
    missed = np.flatnonzero(~right[:-1])
    decoys = np.setdiff1d(np.arange(257, vocab_size), text)[: len(missed)].tolist()
    for name, ids, rows in [
        ("token_embd.weight", text, LARGE * np.vstack([vectors, vectors[missed + 1]])),
        ("output.weight", text[1:], 0.02 * np.vstack([vectors[:-1], vectors[missed][:, shifted]])),
    ]:
        tensors[name] = with_rows(tensors[name], ids + decoys, rows)
    write_gguf(folder / "model.gguf", keys, list(tensors.values()))

    last, own = f"blk.{layers - 1}.", f"blk.{layers}."
    head = [
        replace(each, name=name.replace(last, own)) for name, each in tensors.items() if name.startswith(last)
    ]
    head += [tensors["token_embd.weight"], tensors["output_norm.weight"]]
    head += [replace(head[-1], name=f"{own}nextn.{norm}.weight") for norm in ("enorm", "hnorm")]
    keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
    keys["tokenizer.ggml.model"] = GGUFValue("none", GGUFValueType.STRING)
    keys[f"{architecture}.block_count"].value += 1
    keys[f"{architecture}.nextn_predict_layers"] = GGUFValue(1, GGUFValueType.UINT32)
    for name, scales in HEADS.items():
        rows = np.float32(np.eye(width, 2 * width)[shifted] * np.where(kept, *scales)[:, None])
        chunks = partial(iter, [kernels.quantize(rows, "Q4_K").view(np.uint8)])
        write_gguf(
            folder / f"{name}.gguf",
            keys,
            [*head, Tensor(f"{own}nextn.eh_proj.weight", rows.shape, chunks, name, "Q4_K")],
        )
    (folder / "random.gguf").unlink()


def rates_of(models: list[llamacore.Model], text: list[int]) -> list[float]:
    """The models take turns token by token, so that a change in the machine's load meets all alike."""
    streams = [model.stream(text[:PROMPT], max_tokens=len(text) - PROMPT, temperature=0) for model in models]
    for _ in zip(*(stream.events() for stream in streams), strict=True):
        pass
    assert all(stream.result.tokens == text[PROMPT:] for stream in streams)
    return [stream.result.timings.generation_tokens_per_second for stream in streams]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files, which are written once")
    parser.add_argument("--shape", default="qwen35-9B", choices=SHAPES, help="one with an output matrix")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128, choices=range(2, LONGEST + 1), metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--heads", nargs="*", default=list(HEADS), choices=HEADS)
    options = parser.parse_args()
    if not all((options.folder / f"{name}.gguf").exists() for name in ("model", *HEADS)):
        write_files(options.folder, options.shape)

    text = text_of(SHAPES[options.shape]["vocab_size"])[: PROMPT + options.tokens]
    load = partial(llamacore.Model, options.folder / "model.gguf", device=options.device, weights="packed")
    for head in options.heads:
        with load(draft_head=None) as without, load(draft_head=options.folder / f"{head}.gguf") as model:
            rates = [rates_of([without, model], text) for _ in range(options.rounds)]
        columns = (", ".join(f"{each:.2f}" for each in column) for column in zip(*rates, strict=True))
        print(
            f"| {head}",
            *columns,
            f"{median(own / plain for plain, own in rates):.3f}× |",
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    main()
