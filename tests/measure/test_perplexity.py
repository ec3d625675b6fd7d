import codecs
import re

import numpy as np
import pytest
from reference import log_softmax
from tiny_model import START, TinyModel

from llamacore import Model, ModelFileError, perplexity
from llamacore.measure import chunks, quality
from llamacore.progress import Pace

TEXT = (
    "A control token, <|im_end|>, stays text.\nThe second line goes on for long enough to fill some chunks."
)


def predictions(model, context, bos=()):
    """Log-probabilities at the scored positions as `[chunk, position, token]`, and the true tokens."""
    ids = np.array([*bos, *TEXT.encode()])
    rows = ids[: len(ids) // context * context].reshape(-1, context)
    rows[:, : len(bos)] = bos
    scored = [log_softmax(model.logits(row))[context // 2 : -1] for row in rows]
    return np.array(scored), rows[:, context // 2 + 1 :]


@pytest.mark.parametrize(("context", "bos"), [(32, ()), (21, (START,))])
def test_perplexity_follows_its_definition(tmp_path, context, bos):
    model = TinyModel()
    model.keys["tokenizer.ggml.add_bos_token"] = bool(bos)
    expected, targets = predictions(model, context, bos)
    losses = -np.take_along_axis(expected, targets[..., None], -1)[..., 0]
    result = perplexity(Model(model.write(tmp_path / "tiny.gguf")), TEXT, context=context)
    running = [np.exp(losses[: i + 1].mean()) for i in range(len(losses))]
    assert result.running == pytest.approx(running, rel=1e-3)  # the cache rounds to float16
    assert (result.value, result.tokens, result.kl) == (result.running[-1], losses.size, None)
    assert result.error == pytest.approx(running[-1] * losses.std(ddof=1) / losses.size**0.5, rel=1e-3)


def test_divergence_follows_its_definition(tiny, tmp_path):
    model = TinyModel()
    model.tensors["blk.1.ffn_down.weight"][0][:, :30] = 0
    (theirs, _), (ours, _) = predictions(TinyModel(), 32), predictions(model, 32)
    kl = (np.exp(theirs) * (theirs - ours)).sum(-1)
    result = perplexity(Model(model.write(tmp_path / "other.gguf")), TEXT, context=32, reference=tiny)
    assert (result.kl, result.kl_error) == pytest.approx((kl.mean(), kl.std(ddof=1) / kl.size**0.5), rel=1e-3)
    assert 0 < result.top_agreement == np.mean(ours.argmax(-1) == theirs.argmax(-1)) < 1
    same = perplexity(tiny, TEXT, context=32, reference=tiny)
    assert (same.kl, same.kl_error, same.top_agreement) == (0, 0, 1)


def test_the_pieces_of_a_large_vocabulary_change_nothing(tiny, monkeypatch):
    whole = perplexity(tiny, TEXT, context=32, reference=tiny)
    monkeypatch.setattr(chunks, "_LOGITS_AT_ONCE", 7 * tiny.vocab_size)
    monkeypatch.setattr(quality, "_LOGITS_IN_CACHE", 3 * tiny.vocab_size)
    assert perplexity(tiny, TEXT, context=32, reference=tiny) == whole


def test_a_file_from_windows_reads_as_its_text(tiny, tmp_path):
    text = TEXT[:63]  # the final newline would complete a second chunk
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + f"{text}\n".replace("\n", "\r\n").encode())
    assert perplexity(tiny, tmp_path / "text", context=32) == perplexity(tiny, text, context=32)


def test_chunks_and_progress(tiny, capsys):
    calls = []
    some = perplexity(tiny, TEXT, context=16, chunks=2, progress=lambda *call: calls.append(call))
    assert (calls, capsys.readouterr()) == ([(0, 2), (1, 2), (2, 2)], ("", ""))
    whole = perplexity(tiny, TEXT, context=16, chunks=99, progress=True)
    assert some.running == whole.running[:2]
    assert re.search(rf"6/6 .*{whole.value:.4f}", capsys.readouterr().err)


def test_the_time_left_leaves_out_the_warm_up():
    seconds = [60, *np.random.default_rng(0).uniform(9.5, 10.5, 39)]
    ends = np.cumsum(seconds)
    pace = Pace(40, clock=iter(ends).__next__)
    estimates = [pace.step() for _ in seconds]
    assert estimates[0] is None
    assert estimates[2:] == pytest.approx(ends[-1] - ends[2:], rel=0.1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"text": "wiki.txt"}, ValueError, "8 tokens.*32.*needs a Path"),
        ({"text": b"bytes"}, TypeError, "text"),
        ({"model": "tiny.gguf"}, TypeError, "model must be a Model"),
        ({"reference": "tiny.gguf"}, TypeError, "reference must be a Model"),
        ({"context": 2}, ValueError, "context"),
        ({"chunks": 0}, ValueError, "chunks"),
        ({"progress": "yes"}, TypeError, "progress"),
    ],
)
def test_wrong_arguments(tiny, options, error, words):
    with pytest.raises(error, match=words):
        perplexity(**{"model": tiny, "text": TEXT, "context": 32} | options)


def test_models_that_cannot_be_scored(tiny, tmp_path):
    model = TinyModel()
    model.keys["tokenizer.ggml.tokens"] = (*model.keys["tokenizer.ggml.tokens"][:-1], "<other>")
    model.tensors["output.weight"][0][5, 5] = np.nan
    other = Model(model.write(tmp_path / "other.gguf"))
    with pytest.raises(ValueError, match="another vocabulary"):
        perplexity(tiny, TEXT, context=32, reference=other)
    with pytest.raises(ModelFileError, match=r"other\.gguf gives NaN"):
        perplexity(other, TEXT, context=32)
