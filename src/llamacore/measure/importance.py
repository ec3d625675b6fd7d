"""Collecting an imatrix: how strongly a text drives each column of each matrix."""

import os
from pathlib import Path

from llamacore import _core
from llamacore.arguments import user_path
from llamacore.measure.chunks import cut, logits_from
from llamacore.model import Model
from llamacore.progress import Progress, report_chunks
from llamacore.runtime.loaded import generator_of


def imatrix(
    model: Model,
    text: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    context: int = 512,
    chunks: int | None = None,
    progress: Progress = None,
) -> Path:
    """Run the model over a text, write the importance of its weights to `out`, and return that path.

    A `str` is the text and a `Path` is a file. At most `chunks` pieces of `context` tokens are used.
    `quantize` and llama.cpp both read the result.
    """
    # Imported here so that `import llamacore` does not pay for gguf.
    from llamacore.formats.atomic import check_target
    from llamacore.quantizing.imatrix import write_importance
    from llamacore.quantizing.mixes import setting

    pieces = cut(model, text, context, chunks)
    target, file = user_path(out), None if isinstance(text, str) else user_path(text)
    check_target(target, *generator_of("model", model).input_files, file)
    seen = _core.Observations(inputs=True)
    with report_chunks(progress, len(pieces), "Importance") as finished:
        for tokens in pieces:
            # The last layer and the head see only the tokens whose logits are asked for.
            for _ in logits_from(model, tokens, 0, seen):
                pass
            finished("")
    experts = setting(model.metadata, "expert_count", 0)
    write_importance(target, seen.sums, file.name if file else "text", len(pieces), len(pieces[0]), experts)
    return target
