"""llama.cpp, through llama-cpp-python's C bindings, doing the work that `llamacore bench` does."""

import ctypes
import random
import time
from functools import partial
from pathlib import Path

import llama_cpp as lc
import numpy as np

from llamacore.measure.bench import Workload

BATCH = 2048


class PeerModel:
    def __init__(self, path: Path) -> None:
        lc.set_verbose(False)
        lc.llama_backend_init()
        self.handle = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocab_size = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(self.handle))

    def context(self, threads: int, **settings: object) -> lc.llama_context_p:
        """`settings` are fields of `llama_context_params`."""
        params = lc.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        for name, value in settings.items():
            setattr(params, name, value)
        return lc.llama_init_from_model(self.handle, params)

    def logits(self, tokens: list[int], first: int, threads: int) -> np.ndarray:
        """Those of the positions from `first` on."""
        context, batch = self.context(threads, n_ctx=len(tokens)), lc.llama_batch_init(len(tokens), 0, 1)
        try:
            batch.n_tokens = len(tokens)
            for i, token in enumerate(tokens):
                batch.token[i], batch.pos[i], batch.logits[i] = token, i, i >= first
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            if lc.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            return np.ctypeslib.as_array(
                lc.llama_get_logits(context), (len(tokens) - first, self.vocab_size)
            ).copy()
        finally:
            lc.llama_batch_free(batch)
            lc.llama_free(context)

    def seconds_together(self, sequences: int, steps: int, threads: int, flash: bool) -> float:
        """For `steps` batches with one token of each sequence, after one to warm up."""
        context = self.context(threads, n_ctx=256 * sequences, n_seq_max=sequences, flash_attn_type=flash)
        batch = lc.llama_batch_init(sequences, 0, 1)
        try:
            batch.n_tokens, ends = sequences, []
            for position in range(steps + 1):
                for i in range(sequences):
                    batch.token[i], batch.pos[i], batch.logits[i] = (
                        random.randrange(self.vocab_size),
                        position,
                        True,
                    )
                    batch.n_seq_id[i], batch.seq_id[i][0] = 1, i
                if lc.llama_decode(context, batch):
                    raise RuntimeError("llama_decode failed")
                lc.llama_synchronize(context)
                ends.append(time.perf_counter())
            return ends[-1] - ends[0]
        finally:
            lc.llama_batch_free(batch)
            lc.llama_free(context)

    def close(self) -> None:
        lc.llama_model_free(self.handle)


class PeerTrial:
    """Like compare.py's BlankTrial, on one of llama.cpp's two attention paths."""

    def __init__(self, model: PeerModel, work: Workload, threads: int, flash: bool) -> None:
        self._model, self._work = model, work
        self._together = partial(model.seconds_together, work.sequences, work.steps, threads, flash)
        size = work.depth + work.prompt + work.steps + 8
        new_context = partial(model.context, threads, n_ctx=size, n_batch=BATCH, flash_attn_type=flash)

        # Cancelling each graph at its first node leaves a cache of zeros.
        cancel = lc.ggml_backend_sched_eval_callback(lambda _node, asking, _data: asking)
        self._context = new_context(cb_eval=cancel)
        self._decode(work.depth)
        self._start = (ctypes.c_uint8 * lc.llama_state_seq_get_size(self._context, 0))()
        lc.llama_state_seq_get_data(self._context, self._start, len(self._start), 0)
        self.close()

        self._context = new_context()
        self._decode(8)

    def seconds(self) -> float:
        if self._work.sequences > 1:
            return self._together()
        lc.llama_memory_clear(lc.llama_get_memory(self._context), False)
        if self._work.depth and not lc.llama_state_seq_set_data(
            self._context, self._start, len(self._start), 0
        ):
            raise RuntimeError("llama.cpp cannot go back to this depth")
        start = time.perf_counter()
        for count in [self._work.prompt] + [1] * self._work.steps:
            self._decode(count)
        return time.perf_counter() - start

    def close(self) -> None:
        lc.llama_free(self._context)

    def _decode(self, count: int) -> None:
        for done in range(0, count, BATCH):
            size = min(BATCH, count - done)
            tokens = (ctypes.c_int32 * size)(*random.choices(range(self._model.vocab_size), k=size))
            if lc.llama_decode(self._context, lc.llama_batch_get_one(tokens, size)):
                raise RuntimeError("llama_decode failed")
        lc.llama_synchronize(self._context)
