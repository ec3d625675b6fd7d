"""Makes the files in `stored/` from transformers: `python tests/support/store_families.py [NAME...]`.

It needs the `compare` extra. Run it after adding a family to families.py, or changing one's settings.
"""

import json
import sys
import tempfile
from pathlib import Path

import families
import numpy as np
from families import DOCUMENTS, ENCODERS, QUERY, RERANKERS, run

from llamacore import Tokenizer


def results_of(case):
    """What transformers gives for `case.stored`."""
    if case.name in ENCODERS:
        texts = Tokenizer.load(case.path).encode_documents(DOCUMENTS)
        return np.array([run(case.model, ids).mean(0) for ids in texts])
    if case.name in RERANKERS:
        tokenizer, last_segment = (
            Tokenizer.load(case.path),
            getattr(case.model.config, "type_vocab_size", 1) - 1,
        )
        scores = []
        for ids, start in (tokenizer.encode_pair(QUERY, text) for text in DOCUMENTS):
            segments = [0] * start + [last_segment] * (len(ids) - start)
            scores.append(run(case.model, ids, token_type_ids=segments)[0])
        return np.array(scores)
    logits = case.expected.copy()
    if case.name == "phi3-longrope":  # each position has the logits of the text that ends there
        logits[:32] = run(case.model, case.tokens[:32])
    return families.sample(logits)


def store(name):
    path = families.STORED / f"{name}.npz"
    recipe = {
        "settings": json.dumps(families.settings_of(name)),
        "layout": json.dumps(families.make_layout(name)),
    }
    np.savez(path, **recipe)  # the checkpoint is made from this
    with tempfile.TemporaryDirectory() as folder:
        results = results_of(families.convert_family(name, Path(folder) / "small"))
    np.savez_compressed(path, **recipe, results=results)


if __name__ == "__main__":
    for name in sys.argv[1:] or families.FAMILIES + families.VARIANTS:
        store(name)
