"""Small llama models, written by the gguf package, with their logits in numpy."""

import itertools

import gguf
import numpy as np
import reference
from blocks import decode, kind, random_blocks
from reference import doubles
from vocabularies import bpe

# Ids 0 to 255 are the bytes, and 256 is a merge that no UTF-8 text uses.
START, END = 257, 258
VOCABULARY = bpe(["ÿ ÿ"], control=["<|im_start|>", "<|im_end|>"], bos_token_id=START, eos_token_id=END)
VOCAB_SIZE = 259
# A shape whose rows are whole blocks of every format.
WIDE = {"width": 256, "hidden": 512, "heads": 4, "kv_heads": 2, "head_size": 64}


class TinyModel:
    """`keys` and `tensors` may be edited before `write`. A tensor is (array, format)."""

    def __init__(
        self,
        formats=("F32",),
        *,
        width=48,
        hidden=72,
        layers=2,
        heads=6,
        kv_heads=2,
        head_size=20,
        tied=False,
    ):
        self.architecture = "llama"
        self.keys = {
            "llama.context_length": 512,
            "llama.embedding_length": width,
            "llama.feed_forward_length": hidden,
            "llama.block_count": layers,
            "llama.attention.head_count": heads,
            "llama.attention.head_count_kv": kv_heads,
            "llama.attention.key_length": head_size,
            "llama.attention.value_length": head_size,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
        } | VOCABULARY
        matrices = {"token_embd": (VOCAB_SIZE, width)} | ({} if tied else {"output": (VOCAB_SIZE, width)})
        norms = ["output_norm"]
        for block in (f"blk.{i}." for i in range(layers)):
            norms += [block + "attn_norm", block + "ffn_norm"]
            matrices |= {
                block + "attn_q": (heads * head_size, width),
                block + "attn_k": (kv_heads * head_size, width),
                block + "attn_v": (kv_heads * head_size, width),
                block + "attn_output": (width, heads * head_size),
                block + "ffn_gate": (hidden, width),
                block + "ffn_up": (hidden, width),
                block + "ffn_down": (width, hidden),
            }
        rng = np.random.default_rng(0)
        self.tensors = {f"{name}.weight": (np.float32(rng.normal(1, 0.2, width)), "F32") for name in norms}
        for (name, (rows, cols)), format in zip(matrices.items(), itertools.cycle(formats)):
            raw = random_blocks(rng, format, rows, cols, cols**-0.5)
            self.tensors[f"{name}.weight"] = (raw.view(np.float32) if format == "F32" else raw, format)

    def resize(self, vocab_size):
        """For another vocabulary. The rows repeat."""
        for name in ("token_embd.weight", "output.weight"):
            rows, format = self.tensors[name]
            self.tensors[name] = (np.resize(rows, (vocab_size, rows.shape[1])), format)

    def write(self, path, alignment=None, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_uint32("general.alignment", alignment)
            writer.data_alignment = alignment
        for key, value in self.keys.items():
            if isinstance(value, tuple):
                writer.add_array(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (array, format) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=kind(format))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def logits(self, tokens, size=1 << 30, keep=0):
        def weight(name):
            return doubles(decode(*self.tensors[f"{name}.weight"]))

        def norm(x, name):
            return reference.rms_norm(x, weight(name), 1e-5)

        head_size = self.keys["llama.attention.key_length"]
        dims = self.keys.get("llama.rope.dimension_count", head_size)
        frequencies = 10000.0 ** (-np.arange(0, dims, 2) / dims)
        x = weight("token_embd")[tokens]
        for block in (f"blk.{i}." for i in range(self.keys["llama.block_count"])):
            h = norm(x, block + "attn_norm")
            q, k, v = ((h @ weight(f"{block}attn_{n}").T).reshape(len(x), -1, head_size) for n in "qkv")
            positions = np.arange(len(x))  # the cache holds values and rotated keys in float16
            k = reference.rotate(
                np.float16(reference.rotate(k, positions, frequencies)), -positions, frequencies
            )
            v = np.float16(v)
            a = reference.attention(q, k, v, head_size**-0.5, frequencies, size, keep)
            x = x + a.reshape(len(x), -1) @ weight(block + "attn_output").T
            h = norm(x, block + "ffn_norm")
            f = reference.silu(h @ weight(block + "ffn_gate").T) * (h @ weight(block + "ffn_up").T)
            x = x + f @ weight(block + "ffn_down").T
        return (
            norm(x, "output_norm") @ weight("output" if "output.weight" in self.tensors else "token_embd").T
        )


def reciter(text):
    """A model that answers a newline with `text` and ends its turn. No byte of `text` may come twice."""
    model = TinyModel(width=VOCAB_SIZE, layers=1)
    chain = [*b"\n", *text.encode(), END]
    assert len(set(chain)) == len(chain)
    output = np.zeros((VOCAB_SIZE, VOCAB_SIZE), np.float32)
    output[chain[1:], chain[:-1]] = 10
    model.tensors["token_embd.weight"] = (np.eye(VOCAB_SIZE, dtype=np.float32), "F32")
    model.tensors["output.weight"] = (output, "F32")
    for name in ("blk.0.attn_output.weight", "blk.0.ffn_down.weight"):
        model.tensors[name][0][:] = 0
    return model
