"""Seeded damage to each kind of file that llamacore parses. It must work, or be refused in words.

Each test makes a few hundred cases, or goes on for FUZZ_SECONDS. After a crash, the file `case` in the test's
temporary folder is the one that caused it.
"""

import faulthandler
import hashlib
import itertools
import json
import os
import random
import struct
import time
import warnings

import draft_heads
import gguf
import numpy as np
import pytest
from families import FAMILIES
from pictures import picture, question
from tiny_model import WIDE, TinyModel
from vision_models import MODELS, convert_model
from vocabularies import spm

from llamacore import Context, LlamacoreError, Model, imatrix, quantize

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
NUMBERS = [0, 1, 2, 3, 7, 8, 9, 31, 32, 33, 255, 1024, 1025, 65535, 2**20, 2**31 - 1, 2**31, 2**32 - 1]
NUMBERS += [2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 0x7FC00000, 0x7F800000, 0xBF800000, 0x7F7FFFFF]


def fuzz(folder, count, make, use):
    """`make(rng)` gives a file's bytes and what else `use` needs. Both outcomes must occur."""
    start, outcomes = time.monotonic(), {True: 0, False: 0}
    for seed in itertools.count():
        if time.monotonic() - start > SECONDS and seed >= count:
            break
        content, *more = make(random.Random(seed))
        (folder / "case").unlink(missing_ok=True)
        (folder / "case").write_bytes(content)
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                use(folder / "case", *more)
            outcomes[True] += 1
        except (LlamacoreError, ValueError) as error:
            if isinstance(error, UnicodeError):  # which is not our own
                raise AssertionError(f"seed {seed}") from error
            outcomes[False] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        finally:
            faulthandler.cancel_dump_traceback_later()
    print(f"{outcomes[True]} worked and {outcomes[False]} were refused in {time.monotonic() - start:.0f} s")
    assert min(outcomes.values()) > count / 20


def damaged(rng, content, places):
    """`places` has the start and the size of each field."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start, size = rng.choice(places)
        if size not in (1, 2, 4, 8) or rng.random() < 0.1:
            start, size = start + rng.randrange(max(size, 1)), 1
        old = int.from_bytes(content[start : start + size], "little")
        new = rng.choice(
            [rng.choice(NUMBERS), old + 1, old - 1, old * 2, old // 2, old ^ 1 << rng.randrange(8 * size)]
        )
        content[start : start + size] = (new % 256**size).to_bytes(size, "little")
    if rng.random() < 0.03:
        start = rng.choice(places)[0]
        content[start : start + rng.choice([1, 8, len(content)])] = b""
    return bytes(content)


def with_places(path, tensors=slice(30)):
    """A GGUF file's bytes and fields. Values count more than names, and a long array for little."""
    reader, places = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[tensors])]:
        starts = itertools.accumulate((part.nbytes for part in field.parts), initial=field.offset)
        parts = [(start, part.nbytes) for start, part in zip(starts, field.parts, strict=False)]
        is_key = field.name in reader.fields
        places += parts[:9] + parts[-3:] + parts[3:9] * (8 if is_key and len(parts) < 20 else 0)
    return path.read_bytes(), places + [(int(tensor.data_offset), 4) for tensor in reader.tensors[tensors]]


def test_models(tmp_path, tiny_file, family):
    spaced = TinyModel(["Q4_K", "Q8_0", "IQ4_XS", "F16"], layers=1, **WIDE)
    spaced.keys = {k: v for k, v in spaced.keys.items() if "tokenizer" not in k} | spm({"▁a": 0.0})
    spaced.resize(261)
    paths = [tiny_file, spaced.write(tmp_path / "spaced.gguf")]
    paths += [family(name).path for name in FAMILIES] if SECONDS else []
    seeds = list(map(with_places, paths))

    def use(path, weights):
        with Model(path, threads=1, weights=weights, cache_bytes=1 << 26) as model:
            model.tokenizer.decode(model.tokenizer.encode("a cat, é"))
            if model._runtime.engine.traits.generates:
                model.generate([{"role": "user", "content": "a"}], max_tokens=2, seed=0)
            else:
                model.embed(["a cat"], pooling="mean")

    fuzz(tmp_path, 300, lambda rng: (damaged(rng, *rng.choice(seeds)), rng.choice(["packed", "mapped"])), use)


def test_image_encoders(tmp_path):
    cases = [
        convert_model(name, tmp_path / name) for name in (MODELS if SECONDS else ["idefics3", "qwen3vl"])
    ]
    seeds = [(with_places(case.mmproj), case.model) for case in cases]

    def make(rng):
        encoder, model = rng.choice(seeds)
        return damaged(rng, *encoder), model

    def use(path, source):
        with Model(source, mmproj=path, threads=1, cache_bytes=1 << 26) as model:
            model.generate(question(picture(0), "a"), max_tokens=1, seed=0)

    fuzz(tmp_path, 60, make, use)


def test_draft_heads(tmp_path):
    names = [*draft_heads.FAMILIES, "qwen4exp"] if SECONDS else ["qwen35"]
    paths = [draft_heads.write_with_head(name, tmp_path / name) for name in names]
    seeds = [(with_places(path, tensors=slice(-30, None)), path) for path in paths]

    def make(rng):
        head, model = rng.choice(seeds)
        return damaged(rng, *head), model

    def use(path, source):
        with Model(source, draft_head=path, threads=1, cache_bytes=1 << 26) as model:
            model.generate([5, 6, 7], max_tokens=4, ignore_eos=True, seed=0)

    fuzz(tmp_path, 60, make, use)


def test_saved_contexts(tmp_path, tiny_file, family):
    """The checksums and the size are mostly made right again, or nothing behind them would be reached."""
    paths = [tiny_file]
    paths += [family(name).path for name in ("gemma3", "qwen35", "gpt2")] if SECONDS else []
    seeds = []
    for path, size, kind, count in itertools.product(paths, (20, 64), ("f16", "q4_0"), (3, 130)):
        model = Model(path, threads=1, cache_bytes=1 << 26)
        context = Context(model, size=size, cache_type=kind)
        context.eval([5 + i % 50 for i in range(count)])
        context.save(tmp_path / "seed")
        seeds.append((model, (tmp_path / "seed").read_bytes()))

    def make(rng):
        model, whole = rng.choice(seeds)
        end = 24 + struct.unpack_from("<I", whole, 12)[0]
        header, body = json.loads(whole[24:end]), whole[end + 32 : -32]
        for key in rng.sample(list(header), rng.choice([0, 1, 1, 2])):
            near = [header[key] + step for step in (-32, -1, 1, 32)] if isinstance(header[key], int) else []
            header[key] = rng.choice(
                [*near * 4, rng.choice(NUMBERS), -1, None, 1.5, "error", "q8_0", [], {}, True]
            )
        if rng.random() < 0.5:
            body = damaged(rng, body, [(rng.randrange(len(body) - 4), 4), (0, 4)])
        text = json.dumps(header).encode()
        front = whole[:12] + struct.pack("<IQ", len(text), 88 + len(text) + len(body)) + text
        content = b"".join(part + hashlib.sha256(part).digest() for part in (front, body))
        return damaged(
            rng, content, [(8, 4), (12, 4), (16, 8), (24, 99)]
        ) if rng.random() < 0.1 else content, model

    def use(path, model):
        context = Context.load(model, path)
        context.fork().eval([5])
        context.truncate(len(context) // 2)
        context.eval([6])

    fuzz(tmp_path, 300, make, use)


def test_importance(tmp_path):
    source = TinyModel(width=32, hidden=64, heads=2, head_size=16, layers=1).write(tmp_path / "m.gguf")
    ours = imatrix(Model(source), "abc" * 40, tmp_path / "ours", context=32)
    legacy, places = struct.pack("<i", 7), [(0, 4)]
    for tensor in gguf.GGUFReader(source).tensors:
        if tensor.name.startswith("blk") and len(tensor.shape) == 2:
            name, columns = tensor.name.encode(), int(tensor.shape[0])
            for part in (
                struct.pack("<i", len(name)),
                name,
                *np.int32([[2], [columns]]),
                np.ones(columns, "<f4"),
            ):
                places.append((len(legacy), min(len(bytes(part)), 4)))
                legacy += bytes(part)
    seeds = [with_places(ours), (legacy, places)]

    def use(path, mix):
        quantize(source, tmp_path / "out.gguf", mix, imatrix=path, threads=1)
        tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors[-3:]
        assert all(np.isfinite(gguf.dequantize(each.data, each.tensor_type)).all() for each in tensors)

    fuzz(
        tmp_path,
        150,
        lambda rng: (damaged(rng, *rng.choice(seeds)), rng.choice(["Q4_0", "Q5_1", "IQ4_NL"])),
        use,
    )


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "llamacore")
