"""quantize and convert with a calibration or a size."""

import itertools
import re
import sys
from pathlib import Path

import draft_heads
import families
import numpy as np
import pytest
from blocks import decode
from tiny_checkpoint import make_checkpoint, read_formats, read_keys, read_tensors
from tiny_model import START, WIDE, TinyModel

import llamacore
from llamacore import _core
from llamacore.cli import main
from llamacore.formats.reader import read_model
from llamacore.hardware import memory
from llamacore.measure.chunks import logits_from
from llamacore.quantizing.calibration import Covariance
from llamacore.quantizing.mixes import FLOATS, FORMATS, is_matrix, layer_of
from llamacore.quantizing.recipe import Recipe
from llamacore.quantizing.rounding import ByImportance, WithFeedback
from llamacore.quantizing.sizing import choose_within

QUANTIZED = [format for format in FORMATS if format not in FLOATS]
SMALL = {"width": 64, "hidden": 96, "heads": 4, "kv_heads": 2, "head_size": 16}


def words(seed, length):
    choices = ["the ", "sea ", "is ", "not ", "as ", "still ", "then ", "it ", "sets. "]
    return "".join(np.random.default_rng(seed).choice(choices, length))[:length]


TEXT, HELD_OUT = words(0, 1100), words(1, 600)


def quantize(source, name, *mix, **options):
    return llamacore.quantize(source, source.with_name(name), *mix, **{"threads": 1} | options)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def rounding_for(x, has_opening=False):
    cpu, covariance = Recipe("F16", threads=1).cpu(), Covariance(x.shape[1])
    covariance.add(cpu, x, has_opening)
    return covariance.rounding(cpu)


def divergence(path, source):
    with llamacore.Model(path, threads=1) as model, llamacore.Model(source, threads=1) as reference:
        return llamacore.perplexity(model, HELD_OUT, context=128, reference=reference).kl


@pytest.fixture
def small(tmp_path):
    return TinyModel(**SMALL).write(tmp_path / "small.gguf")


def correlated(rng, count, width):
    """Inputs with a few strong directions, and columns of unequal size."""
    x = rng.normal(size=(count, 16)) @ rng.normal(size=(16, width)) + rng.normal(size=(count, width))
    return np.float32(x * np.exp(rng.normal(0, 0.5, width)))


@pytest.mark.parametrize(("count", "width"), [(1, 32), (70, 224), (300, 512)])
@pytest.mark.parametrize("rounded", [False, True])
def test_the_covariance_is_numpys(isa, rounded, count, width):
    cpu = _core.Cpu(isa, 2, rounded)
    x = correlated(np.random.default_rng(0), count, width)
    sums = np.zeros((width, width), np.float32)
    for part in (x[:33], x[33:]):
        _core.add_covariance(cpu, sums, part)
    x = np.float64(decode(cpu.quantize(x, "BF16"), "BF16"))
    lengths = np.linalg.norm(x, axis=0)
    assert (np.tril(abs(sums - x.T @ x)) <= 2**-12 * np.outer(lengths, lengths)).all()


@pytest.mark.parametrize(("format", "width"), [*((f, 512) for f in QUANTIZED), ("Q4_0", 160), ("Q5_1", 32)])
def test_feedback_costs_what_it_says_and_less_than_importance(cpu, format, width):
    rng = np.random.default_rng(0)
    x, w = correlated(rng, 1024, width), np.float32(rng.normal(0, 0.1, (21, width)))
    sums = x.T @ x
    damping = sums.diagonal() / 100
    h = np.float64(sums) + np.diag(damping)

    def cost(blocks):
        errors = w - decode(blocks, format)
        return ((errors @ h) * errors).sum()

    blocks, claimed = _core.Feedback(cpu, np.tril(sums), damping.tolist()).quantize(cpu, w, format)
    # The claim leaves out the last refit of each block's scales, which only gains.
    assert 0.7 * claimed < cost(blocks) < 1.01 * claimed
    assert cost(blocks) < 0.7 * cost(cpu.quantize(w, format, sums.diagonal().copy()))


@pytest.mark.parametrize(
    ("format", "width", "height"), [("Q8_0", 32, 1), ("Q8_0", 416, 70), ("Q6_K", 512, 230)]
)
def test_an_aimed_matrix_is_rounded_to_numpys_ridge_regression(cpu, format, width, height):
    rng = np.random.default_rng(0)
    x, (w, other) = correlated(rng, 600, width), np.float32(rng.normal(0, 0.1, (2, height, width)))
    covariance = Covariance(width, height)
    covariance.add(cpu, x, y=x @ other.T)
    h = np.float64(x.T @ x) + np.diag(covariance.damping())
    change = np.linalg.solve(h, x.T @ (x @ (other - w).T)).T
    errors = decode(covariance.rounding(cpu, w).round(w, format), format) - (w + change)
    assert ((errors @ h) * errors).sum() < 1e-3 * ((change @ h) * change).sum()


def test_a_later_matrix_takes_back_earlier_errors(small):
    first = {r"blk\.0\.attn": "Q4_0"}
    alone = quantize(small, "alone.gguf", "F32", calibration=TEXT, overrides=first)
    helped = quantize(small, "helped.gguf", "F32", calibration=TEXT, overrides=first | {"ffn_down": "Q8_0"})
    assert divergence(helped, small) < 0.8 * divergence(alone, small)


@pytest.mark.parametrize("format", QUANTIZED)
def test_degenerate_inputs_and_weights_are_still_rounded_well(format):
    rng = np.random.default_rng(0)
    w = np.float32(rng.normal(0, 1, (4, 256)) * [[0], [1e-3], [1], [1e3]])
    massive = np.float32(rng.normal(size=(64, 256)))
    massive[0, :3] = 1e6
    for x in (np.zeros((64, 256), np.float32), np.ones((64, 256), np.float32), massive):
        rounding = rounding_for(x)
        errors = decode(rounding.round(w, format), format) - w
        assert (np.linalg.norm(errors, axis=1) <= 0.6 * np.linalg.norm(w, axis=1)).all()


def test_the_opening_token_is_rounded_for_most_exactly():
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.normal(size=(512, 256))), np.float32(rng.normal(size=(64, 256)))
    plain, favoured = (decode(rounding_for(x, flag).round(w, "Q4_0"), "Q4_0") - w for flag in (False, True))
    assert np.square(favoured @ x[0]).sum() < 0.3 * np.square(plain @ x[0]).sum()
    assert np.square(favoured @ x[1:].T).sum() < 1.05 * np.square(plain @ x[1:].T).sum()


def test_only_the_experts_of_the_first_token_have_the_opening(family):
    case, name = family("qwen3moe"), "blk.0.ffn_down_exps.weight"
    stepper = Recipe("F16", threads=1).stepper(case.path)
    alone, together = (stepper.advance(stepper.start(t), {name}) for t in (case.tokens[:1], case.tokens))
    assert [flag for _, _, flag, _ in together] == [len(values) > 0 for _, values, _, _ in alone]


def test_a_rarely_reached_expert_is_rounded_by_importance():
    x = correlated(np.random.default_rng(0), 64, 32)
    kinds = [type(rounding_for(x[:n])) for n in (0, 5, 64)]
    assert kinds == [ByImportance, ByImportance, WithFeedback]


@pytest.mark.parametrize("name", families.DECODERS)
def test_stepping_gives_the_engines_inputs_and_logits(family, name):
    path, tokens = family(name).path, family(name).tokens
    seen = _core.Observations(inputs=True)
    with llamacore.Model(path, threads=1, device="cpu") as model:
        expected = np.concatenate(list(logits_from(model, tokens, 0, seen)))
    sums = {name: parts[0] for name, parts in seen.sums.items()}
    stepper = Recipe("F16", threads=1).stepper(path)
    text, other, wanted = stepper.start(tokens), stepper.start(tokens[::-1]), stepper.tensors
    original, tensors = Recipe("F16", threads=1).stepper(path), {t.name: t for t in read_model(path)[1]}
    plain = original.start(tokens)
    while inputs := stepper.advance(text, wanted):
        stepper.advance(other, wanted)
        original.run_to([plain], text.block)
        np.testing.assert_array_equal(plain.stream, text.stream)
        for matrices, values, _, added_bias in inputs:
            if added_bias is not None:  # then that product is all that the block adds
                weights = tensors[matrices[0]]
                weights = decode(np.concatenate(list(weights.chunks())), weights.format)
                added = values.reshape(len(tokens), -1) @ weights.T + np.float32(added_bias or 0)
                assert np.linalg.norm(
                    original.next_stream(plain) - plain.stream - added
                ) < 0.02 * np.linalg.norm(added)
            wanted -= {matrix.partition("#")[0] for matrix in matrices}
            for squares in (sums.pop(matrix) for matrix in matrices):
                rows = np.float64(values).reshape(-1, len(squares))
                np.testing.assert_allclose(np.square(rows).sum(0), squares, rtol=1e-12)
    assert not sums
    np.testing.assert_array_equal(stepper.finish(text), expected)


@pytest.mark.parametrize("name", [name for name in families.REPRESENTATIVES if name in families.DECODERS])
def test_every_kind_of_block_is_calibrated(family, name, tmp_path):
    options = {"requantize": True, "threads": 1}
    if "mxfp4" in name:
        name = name.removesuffix("-mxfp4")
    source = family(name).path
    plain = llamacore.quantize(source, tmp_path / "plain.gguf", "Q4_0", **options)
    better = llamacore.quantize(source, tmp_path / "better.gguf", "Q4_0", calibration=TEXT, **options)
    before, after = ({t.name: t for t in read_model(path)[1]} for path in (plain, better))
    for tensor in after.values():
        if is_matrix(tensor) and tensor.format not in FLOATS and layer_of(tensor.name) >= 0:
            assert not np.array_equal(*(next(iter(t.chunks())) for t in (tensor, before[tensor.name])))
    assert divergence(better, source) < divergence(plain, source)


def test_k_formats_beat_an_imatrix_and_do_not_depend_on_the_threads(tmp_path):
    source = TinyModel(**WIDE, layers=1, tied=True).write(tmp_path / "wide.gguf")
    with llamacore.Model(source, threads=1) as model:
        imatrix = llamacore.imatrix(model, TEXT, tmp_path / "imatrix.gguf")
    plain = quantize(source, "plain.gguf", "Q3_K_M", imatrix=imatrix)
    one, three = (quantize(source, f"{n}.gguf", "Q3_K_M", calibration=TEXT, threads=n) for n in (1, 3))
    assert one.read_bytes() == three.read_bytes()
    assert read_formats(one) == read_formats(plain)
    assert divergence(one, source) < 0.7 * divergence(plain, source)


def test_later_matrices_get_their_inputs_through_the_quantized_ones(small):
    def last(first):
        path = quantize(small, "out.gguf", "Q4_0", calibration=TEXT, overrides={r"blk\.0\.attn_v": first})
        return read_tensors(path)["blk.0.attn_output.weight"], read_tensors(path)["blk.0.attn_q.weight"]

    (output_a, query_a), (output_b, query_b) = last("Q4_0"), last("F32")
    assert np.array_equal(query_a, query_b)
    assert not np.array_equal(output_a, output_b)


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    options = {name: {f: 32 * int(rng.integers(1, 50)) for f in "abc"} for name in "vwxyz"}
    losses = {name: {f: rng.exponential() / size for f, size in own.items()} for name, own in options.items()}
    least, spare = sum(min(own.values()) for own in options.values()), int(rng.integers(0, 4000))

    def total(table, choice):
        return sum(table[name][f] for name, f in zip(options, choice, strict=True))

    fitting = [c for c in itertools.product("abc", repeat=5) if total(options, c) <= least + spare]
    chosen = choose_within(options, losses, spare)
    assert tuple(chosen[name] for name in options) == min(fitting, key=lambda c: total(losses, c))


@pytest.mark.parametrize("calibration", [None, TEXT], ids=["plain", "calibrated"])
def test_a_size_goes_where_it_matters(tmp_path, calibration):
    model = TinyModel(**SMALL)
    model.tensors["blk.1.ffn_down.weight"][0][:] *= 1e-3  # so this FFN hardly counts
    source = model.write(tmp_path / "model.gguf")
    fixed = quantize(source, "fixed.gguf", "Q5_0", calibration=calibration)
    size = fixed.stat().st_size
    one, two = (quantize(source, f"{n}.gguf", size=size, calibration=calibration, threads=n) for n in (1, 2))
    assert one.read_bytes() == two.read_bytes()
    assert 0.98 * size < one.stat().st_size <= size
    assert {read_formats(one)[f"blk.1.ffn_{role}.weight"] for role in ("gate", "up", "down")} <= {
        "Q4_0",
        "IQ4_NL",
    }
    assert divergence(one, source) < divergence(fixed, source)


def test_a_size_spends_nothing_on_the_first_tokens_own_prediction(tmp_path):
    """The last FFN acts on the first token alone, with large weights that cancel until they are rounded."""
    model = TinyModel(**SMALL)
    model.keys["tokenizer.ggml.add_bos_token"] = True
    w = {name.removesuffix(".weight"): array for name, (array, _) in model.tensors.items()}
    for name in ("blk.0.attn_output", "blk.0.ffn_down", "blk.1.attn_output"):
        w[name][0] = 0
    w["token_embd"][:, 0] = np.arange(len(w["token_embd"])) == START
    for name in ("blk.1.ffn_gate", "blk.1.ffn_up"):
        w[name][:] = np.eye(64)[0]
    down = w["blk.1.ffn_down"]
    down[:] = 1000 * (down - down.mean(1, keepdims=True))
    source = model.write(tmp_path / "model.gguf")
    out = quantize(source, "out.gguf", size=quantize(source, "fixed.gguf", "Q5_0").stat().st_size)
    assert read_formats(out)["blk.1.ffn_down.weight"] in ("Q4_0", "IQ4_NL")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_measuring_for_a_size_leaves_the_model_in_its_file(tmp_path):
    source, resident = TinyModel(**WIDE, layers=12).write(tmp_path / "model.gguf"), []

    def look(*_):
        maps = Path("/proc/self/smaps").read_text()
        sizes = re.findall(re.escape(str(source)) + r"\n.*?Rss: *(\d+) kB", maps, re.DOTALL)
        resident.append(1024 * sum(map(int, sizes)))

    quantize(source, "out.gguf", size=source.stat().st_size // 4, progress=look)
    assert 0 < max(resident) < source.stat().st_size / 3


def test_the_least_size_is_told_at_once_and_can_be_met(small):
    options, calls = {"calibration": TEXT, "overrides": {"attn_v": "F32"}}, []
    with pytest.raises(ValueError, match="the least that this model can take is") as caught:
        quantize(small, "out.gguf", size=1000, progress=lambda *done: calls.append(done), **options)
    assert not calls
    least = int(re.findall(r"[\d,]{4,}", str(caught.value))[-1].replace(",", ""))
    with pytest.raises(ValueError, match="the least"):
        quantize(small, "out.gguf", size=least - 1, **options)
    out = quantize(small, "out.gguf", size=least, **options)
    assert out.stat().st_size == least
    assert read_formats(out)["blk.0.attn_v.weight"] == "F32"
    assert set(read_formats(quantize(small, "out.gguf", size=2**60)).values()) == {"F16", "F32"}


def test_convert_and_the_commands_take_both(tmp_path, capsys):
    folder, text = make_checkpoint(tmp_path / "checkpoint"), tmp_path / "text.txt"
    text.write_text(TEXT)
    f16 = llamacore.convert(folder, tmp_path / "f16.gguf")
    size = str(f16.stat().st_size // 2)
    flags = ["--size", size, "--calibration", str(text), "-t", "1"]
    assert not main(["convert", str(folder), str(tmp_path / "a.gguf"), *flags])
    assert not main(["quantize", str(f16), str(tmp_path / "b.gguf"), *flags])
    assert names_in(tmp_path) == ["a.gguf", "b.gguf", "checkpoint", "f16.gguf", "text.txt"]
    assert read_formats(tmp_path / "a.gguf") == read_formats(tmp_path / "b.gguf")
    assert 0.9 * int(size) < (tmp_path / "a.gguf").stat().st_size <= int(size)
    assert read_keys(tmp_path / "a.gguf")["quantize.calibration.tokens"] > 0
    assert main(["quantize", str(f16), str(tmp_path / "c.gguf")])
    assert "--size" in capsys.readouterr().err


@pytest.mark.parametrize("goal", [{"quantize": "Q4_0"}, {"size": 100_000}], ids=["mix", "size"])
def test_progress_is_steady_and_an_interruption_leaves_nothing(tmp_path, goal):
    folder, out, calls = make_checkpoint(tmp_path / "checkpoint"), tmp_path / "out.gguf", []
    options = goal | {"calibration": TEXT, "threads": 1}
    llamacore.convert(folder, out, progress=lambda *done: calls.append(done), **options)
    done, totals = zip(*calls, strict=True)
    assert (done[0], {done[-1]}, list(done)) == (0, set(totals), sorted(done))
    assert max(np.diff(done)) < 0.2 * done[-1]

    out.write_bytes(b"old")
    for stop in (done[2], done[len(done) * 3 // 4], done[-1]):

        def interrupt(now, _, stop=stop):
            if now >= stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            llamacore.convert(folder, out, progress=interrupt, **options)
        assert (names_in(tmp_path), out.read_bytes()) == (["checkpoint", "out.gguf"], b"old")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "or a size"),
        ({"mix": "Q4_0", "size": 10**6}, ValueError, "cannot be combined"),
        ({"size": 1e6}, TypeError, "size must be an integer"),
        ({"mix": "F16", "calibration": TEXT}, ValueError, "calibration has no effect"),
        ({"mix": "Q4_0", "calibration": TEXT, "imatrix": "x"}, ValueError, "leave the imatrix out"),
        ({"mix": "Q4_0", "calibration": "text.txt"}, ValueError, "a file needs a Path"),
        ({"mix": "Q4_0", "calibration": ""}, ValueError, "one chunk takes 512"),
        ({"mix": "Q4_0", "calibration": [TEXT]}, TypeError, "calibration must be a str"),
        ({"mix": "Q4_0", "calibration": Path("missing.txt")}, FileNotFoundError, "missing.txt"),
    ],
)
def test_bad_arguments_are_named(small, options, error, message):
    with pytest.raises(error, match=message):
        quantize(small, "out.gguf", **options)
    assert names_in(small.parent) == [small.name]


def test_a_draft_head_alone_is_refused(tmp_path):
    _, head = draft_heads.split(draft_heads.write_with_head("qwen35moe", tmp_path / "model"), tmp_path)
    for goal in ({"mix": "Q4_0", "calibration": TEXT}, {"size": 10**6}):
        with pytest.raises(llamacore.UnsupportedModelError, match="is a draft head; give only a mix"):
            quantize(head, "out.gguf", **goal)


def test_what_cannot_be_calibrated_is_refused(small, family, tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text(TEXT)
    with pytest.raises(ValueError, match="also an input"):
        quantize(small, text.name, "Q4_0", calibration=text)
    with pytest.raises(llamacore.UnsupportedModelError, match="encoder"):
        llamacore.quantize(family("bert").path, tmp_path / "out.gguf", "Q4_0", calibration=TEXT * 4)
    for name, message in (("blk.1.ffn_up", "ffn_up.* holds NaN"), ("token_embd", "gets NaN")):
        model = TinyModel(**SMALL)
        model.tensors[f"{name}.weight"][0][:, 0] = np.nan
        with pytest.raises(llamacore.ModelFileError, match=message):
            quantize(model.write(tmp_path / "bad.gguf"), "out.gguf", "Q4_0", calibration=TEXT)
    for free, remedy in ((300_000, "shorter text"), (4 * SMALL["hidden"] ** 2, "an imatrix instead")):
        monkeypatch.setattr(memory.HOST, "free", lambda free=free: free)
        with pytest.raises(llamacore.OutOfMemoryError, match=remedy):
            quantize(small, "out.gguf", "Q4_0", calibration=TEXT)
    monkeypatch.setattr(memory.HOST, "free", lambda: 10_000)
    with pytest.raises(llamacore.OutOfMemoryError, match="for a size takes"):
        quantize(small, "out.gguf", size=10**6)
