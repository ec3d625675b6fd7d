"""Every kernel compiles with NVRTC, which needs no GPU, for each generation from Turing on."""

import ctypes
import re
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.name: path.read_text()
    for folder in ("csrc/gpu", "cuda")
    for path in (ROOT / folder).glob("kernels/*")
}

Q4_K = "BITS=4 ZERO=0 SUB_BYTES=2 PARTS=1 NESTED=1 MINS=1 BFLOAT=0 TILE_BYTES=576"
Q4_K += " SHARING=1 INDEX_BITS=0 SIGN_BITS=0 DIVISOR=1"
IQ3_XXS = f"{Q4_K} BITS=3 ZERO=64 SUB_BYTES=0 MINS=0 TILE_BYTES=384 INDEX_BITS=8 SIGN_BITS=7 DIVISOR=2"
HEADS = "KEY_SIZE=128 VALUE_SIZE=128 KEY_BITS=16 VALUE_BITS=16"
PORTABLE = f"THREADS=128 QUERIES=2 KEYS_AHEAD=4 SEGMENT=256 TOP_WEIGHT=1.0F {HEADS}"
TENSOR_CORES = f"SEGMENT=128 TOP_WEIGHT=0x1p14F {HEADS}"
GROUPS = "GROUPS=8 USED_GROUPS=4 GROUP_BEST=2"
# One set of definitions for each form of a kernel that needs any. The self-test compiles the others on a GPU.
FORMS = {
    "attend": [PORTABLE, f"{PORTABLE} LATENT=1 KEY_SIZE=64 VALUE_SIZE=512", f"{PORTABLE} SPARSE=1"],
    "fold_segments": [TENSOR_CORES],
    "delta_gate": ["THREADS=128 SIZE=128 TAPS=4"],
    "delta_rule": [
        "SIZE=128 TAPS=4 WHOLE_HEAD=1 CHUNK=1",
        "SIZE=128 TAPS=4 WHOLE_HEAD=0 CHUNK=16",
        "SIZE=128 TAPS=4 WHOLE_HEAD=1 CHUNK=1 GROUPED=1 SIGMOID_GATE=1",
    ],
    "scan": ["SIZE=128 CHUNK=8"],
    "shortlist": ["THREADS=32"],
    "norm": ["", "RUNS=8"],
    "route": ["", f"SIGMOID=1 NORMALIZED=1 BIASED=1 {GROUPS}", f"SIGMOID=0 NORMALIZED=0 BIASED=0 {GROUPS}"],
    "gather": [Q4_K],
    "matmul": [f"THREADS=128 TOKENS=64 {Q4_K}"],
    "matvec": [f"TOKENS=4 PANELS=2 DEPTH=1 {Q4_K}"],
    "mma_matvec": [
        f"THREADS=512 TOKENS=1 SHARED_CODEBOOK=1024 {IQ3_XXS}",
        *(f"THREADS=512 TOKENS={tokens} SHARED_CODEBOOK=0 {Q4_K}" for tokens in (1, 8)),
    ],
    "mma_decode": [TENSOR_CORES],
    "mma_attend": [f"THREADS=128 {TENSOR_CORES}"],
    "mma_input": ["WARPGROUPS=0", "WARPGROUPS=1"],
    "mma_matmul": [f"TOKENS=32 PAIRS=2 SPLIT=1 {Q4_K}", f"THREADS=128 TOKENS=64 PAIRS=2 SPLIT=0 {Q4_K}"],
    "mma_queries": [f"THREADS=128 {TENSOR_CORES}"],
    "wgmma_matmul": [f"TOKENS={tokens} STAGES=6 PENDING=1 {Q4_K}" for tokens in (64, 128)],
    "wgmma_split": [f"THREADS=544 TOKENS=32 STAGES=8 {Q4_K}"],
}
KERNELS = sorted(name.removesuffix(".cl") for name, text in SOURCES.items() if "\nKERNEL " in text)


@cache
def nvrtc():
    libraries = {
        file.name.split(".")[0]: file.locate()
        for file in files("nvidia-cuda-nvrtc")
        if ".alt" not in file.name
    }
    ctypes.CDLL(libraries["libnvrtc-builtins"])
    return ctypes.CDLL(libraries["libnvrtc"])


def expanded(name, seen):
    if name in seen:
        return ""
    seen.add(name)
    return re.sub(r'#include "(.*)"', lambda match: expanded(match[1], seen), SOURCES[name])


def compile_log(kernel, form, capability, *more):
    """Returns whether it compiled, and what the compiler said."""
    seen, program, size = set(), ctypes.c_void_p(), ctypes.c_size_t()
    source = expanded("cuda_macros.cl", seen) + expanded(f"{kernel}.cl", seen)
    common = f"THREADS=256 {kernel}={kernel}_kernel PTX={capability} OVERLAPS={int(capability >= 90)}"
    defines = dict(each.split("=") for each in f"{common} {form}".split())
    options = [f"-arch=sm_{capability}{'a' * (capability == 90)}", "-default-device", "-w", *more]
    options = [each.encode() for each in options + [f"-D{name}={value}" for name, value in defines.items()]]
    assert (
        nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    )
    status = nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc().nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc().nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
def test_every_kernel_compiles(capability):
    for kernel in KERNELS:
        forms = FORMS.get(kernel, [""]) if capability == 90 or "wgmma" not in kernel else []
        # The options of a portable kernel use no instruction that a generation could lack.
        for form in forms if capability == 90 or (ROOT / f"cuda/kernels/{kernel}.cl").exists() else forms[:1]:
            compiled, log = compile_log(kernel, form, capability)
            assert compiled, f"{kernel} with {form}: {log}"
