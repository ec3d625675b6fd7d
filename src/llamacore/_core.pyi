from collections.abc import Callable
from collections.abc import Sequence as _Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]

PAGE_TOKENS: int
MOST_HEAD_DRAFTS: int
STREAMED_BATCH: int

class Tensor:
    @property
    def name(self) -> str: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    def read(self, first_row: int, rows: int) -> _Bytes: ...

class Gguf:
    def __init__(self, path: bytes) -> None: ...
    @property
    def version(self) -> int: ...
    @property
    def metadata(self) -> dict[str, Any]: ...
    @property
    def value_types(self) -> dict[str, int]: ...
    @property
    def tensors(self) -> list[Tensor]: ...

class Pieces:
    def __init__(self, bytes: _Sequence[bytes]) -> None: ...

class DrySettings:
    def __init__(
        self,
        *,
        multiplier: float,
        base: float,
        allowed_length: int,
        last_n: int,
        breakers: _Sequence[bytes],
        pieces: Pieces | None,
    ) -> None: ...

class SamplerSettings:
    temperature: float
    top_k: int
    typical_p: float
    top_p: float
    min_p: float
    xtc_probability: float
    xtc_threshold: float
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    dry: DrySettings
    logit_bias: list[tuple[int, float]]
    seed: int
    end_tokens: list[int]
    def __init__(self) -> None: ...

class Sampler:
    def __init__(self, settings: SamplerSettings, history: _Sequence[int]) -> None: ...
    @property
    def seconds(self) -> float: ...
    def sample(self, logits: _Floats) -> int: ...
    def probabilities(self, logits: _Floats) -> _Floats: ...

class Adapter: ...

class Sequence:
    def __len__(self) -> int: ...
    @property
    def page_tables(self) -> list[tuple[int, int, int, int]]: ...
    @property
    def state_bytes(self) -> int: ...
    def bytes_for(self, tokens: int) -> int: ...
    def reach(self, length: int) -> int: ...
    def fork(self) -> Sequence: ...
    def reserve(self, count: int, drafts: int = 0) -> None: ...
    def drop_spare_states(self) -> None: ...
    def drop_draft_cache(self) -> None: ...
    def truncate(self, length: int) -> int: ...
    def adopt(self, other: Sequence, length: int) -> None: ...
    def restore(self, length: int, gap_ends: tuple[int, int]) -> None: ...

class SampleStream:
    def __init__(self, sampler: Sampler, alternatives: int | None) -> None: ...
    @property
    def seconds(self) -> float: ...
    @property
    def ended(self) -> bool: ...
    def allow(self, masks: list[bytes]) -> None: ...
    def check(self) -> None: ...
    def since(self, first: int) -> list[tuple[int, float, list[tuple[int, float]]]]: ...

class DraftCosts:
    def choose(self, chance: float) -> int: ...
    def record(self, drafts: int, seconds: float, start: int, end: int) -> None: ...

class DraftPolicy:
    def __init__(self, *, timed: bool = True) -> None: ...
    @property
    def drafted(self) -> int: ...
    @property
    def accepted(self) -> int: ...
    def worthwhile(self, least_chance: float) -> int: ...
    def begin(self, most: int, least_chance: float) -> int: ...
    def vocabulary(self, vocab_size: int) -> int: ...

class Observations:
    def __init__(self, *, inputs: bool = True) -> None: ...
    @property
    def seconds(self) -> dict[str, float]: ...
    @property
    def sums(self) -> dict[str, tuple[NDArray[np.float64], int, NDArray[np.float64]]]: ...

class Obstacle:
    class Kind(Enum):
        NOT_ASKED = 0
        NO_MEMORY = 1
        FAULTY_KERNEL = 2

    @property
    def kind(self) -> Kind: ...
    @property
    def reason(self) -> str: ...

class ImageSpan:
    def __init__(
        self, start: int, count: int, columns: int, attention: str, rows: _Floats | None
    ) -> None: ...

class VisionEncoder:
    def __init__(
        self, file: Gguf, *, isa: str, threads: int, gpu: Gpu | None, progress: Callable[[int], object]
    ) -> None: ...
    @property
    def on_gpu(self) -> bool: ...
    def encode(
        self,
        pixels: _Floats,
        positions: _Floats | None,
        places: NDArray[np.int32],
        windows: _Sequence[int],
        poll: Callable[[], object],
    ) -> _Floats: ...

class Span:
    images: list[ImageSpan]
    def __init__(
        self,
        sequence: Sequence,
        tokens: _Sequence[int],
        outputs: int,
        samples: SampleStream | None = None,
        max_samples: int = 1,
        second: int = 0,
        output: str = "logits",
        policy: DraftPolicy | None = None,
        most_drafts: int = 0,
        least_chance: float = 1,
    ) -> None: ...

class Engine:
    def __init__(
        self,
        file: Gguf,
        *,
        isa: str,
        threads: int,
        lock: bool,
        cache_bytes: int,
        packs: Callable[[int], bool],
        progress: Callable[[int], object],
        gpu: Gpu | None = None,
        gpu_layers: int | None = None,
        types: tuple[str, str] = ...,
        context_size: int | None = None,
        cpu_moe: int = 0,
        host_bytes: int = 0,
        draft_file: Gguf | None = None,
        needs_draft_head: bool = False,
    ) -> None: ...
    @property
    def draft_fault(self) -> str: ...
    @property
    def placement(self) -> list[tuple[int, Obstacle | None]]: ...
    @property
    def host_experts(self) -> dict[int, Obstacle]: ...
    @property
    def streamed_from(self) -> int: ...
    @property
    def batch_dependence(self) -> str: ...
    @property
    def faults(self) -> list[str]: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def context_length(self) -> int: ...
    @property
    def traits(self) -> dict[str, Any]: ...
    @property
    def cache_bytes_used(self) -> int: ...
    @property
    def cache_bytes(self) -> int: ...
    @property
    def host_cache_bytes_used(self) -> int: ...
    def limit_host_cache(self, nbytes: int) -> None: ...
    def new_sequence(
        self, size: int, keep: int, types: tuple[str, str], adapter: Adapter | None = None, scale: float = 1
    ) -> Sequence: ...
    def load_adapter(self, file: Gguf) -> Adapter: ...
    def read_positions(self, sequence: Sequence, table: int, first: int, count: int) -> _Bytes: ...
    def write_positions(
        self, sequence: Sequence, table: int, first: int, count: int, data: _Bytes
    ) -> None: ...
    def read_state(self, sequence: Sequence) -> _Bytes: ...
    def write_state(self, sequence: Sequence, data: _Bytes) -> None: ...
    def reserve_head(self, sequence: Sequence, count: int) -> None: ...
    def draft(
        self, sequence: Sequence, token: int, count: int, vocabulary: int
    ) -> tuple[list[int], _Floats]: ...
    def step(
        self,
        spans: _Sequence[Span],
        seconds: float,
        poll: Callable[[], object],
        seen: Observations | None,
    ) -> list[_Floats]: ...

class _Operations:
    def matmul(self, x: _Floats, raw: _Bytes, format: str) -> _Floats: ...
    def glu(self, x: _Floats, gate: _Bytes, up: _Bytes, format: str) -> _Floats: ...
    def rms_norm(self, x: _Floats, weight: _Sequence[float], epsilon: float) -> _Floats: ...
    def matmul_heads(self, x: _Floats, raw: _Bytes, format: str, heads: int) -> _Floats: ...
    def route(
        self,
        scores: _Floats,
        *,
        used: int,
        sigmoid: bool,
        normalized: bool,
        bias: _Sequence[float],
        groups: tuple[int, int, int],
    ) -> _Floats: ...
    def convolve(
        self,
        inputs: tuple[_Floats],
        *,
        filter: _Floats,
        bias: _Sequence[float],
        silu: bool,
        steps: _Sequence[_Sequence[int]],
    ) -> _Floats: ...
    def scan(
        self,
        inputs: tuple[_Floats, _Floats, _Floats],
        *,
        filter: _Floats,
        bias: _Sequence[float],
        by_head: _Sequence[_Sequence[float]],
        norm: _Sequence[float],
        groups: int,
        epsilon: float,
        steps: _Sequence[_Sequence[int]],
    ) -> _Floats: ...
    def delta_rule(
        self,
        inputs: tuple[_Floats, _Floats, _Floats, _Floats],
        *,
        filter: _Floats,
        decay: _Sequence[float],
        alpha_bias: _Sequence[float],
        norm: _Sequence[float],
        epsilon: float,
        steps: _Sequence[_Sequence[int]],
    ) -> _Floats: ...
    def attention(
        self,
        q: _Floats,
        k: _Floats,
        v: _Floats,
        *,
        heads: int,
        kv_heads: int,
        scale: float,
        frequencies: _Sequence[float],
        size: int,
        keep: int,
        types: tuple[str, str],
    ) -> _Floats: ...

class Cpu(_Operations):
    def __init__(self, isa: str, threads: int) -> None: ...
    def dequantize(self, raw: _Bytes, format: str) -> _Floats: ...
    def quantize(
        self, x: _Floats, format: str, importance: _Floats | None = None, means: _Floats | None = None
    ) -> _Bytes: ...

class Gpu(_Operations):
    def __init__(
        self,
        driver: str,
        index: int,
        *,
        cache_folder: bytes,
        isa: str,
        threads: int,
        tuned: bool,
        library: bool | None,
        host_spare: int = ...,
        budget: int = ...,
    ) -> None: ...
    @property
    def shares_memory(self) -> bool: ...
    @property
    def used_bytes(self) -> int: ...
    @property
    def kernel_count(self) -> int: ...
    def speedup(self) -> float | None: ...
    def check_all(self) -> list[tuple[str, str]]: ...

class Driver:
    @property
    def may_exist(self) -> bool: ...
    @property
    def libraries(self) -> str: ...
    @property
    def nodes(self) -> str: ...

def drivers() -> dict[str, Driver]: ...
def find_gpus(driver: str) -> list[tuple[str, str, bool, int]]: ...
def performance_cores() -> int: ...
def free_memory() -> int: ...
def instruction_sets() -> list[str]: ...
