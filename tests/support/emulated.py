"""A cross-compiled engine, reached through driver.cpp: ARM64 under qemu, or Windows under Wine."""

import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
# Each test's name for a processor, with qemu's name and the best instruction set that it has.
PROCESSORS = {
    "neon-a53": ("cortex-a53", "neon"),
    "neon-n1": ("neoverse-n1", "dotprod"),
    "neon-max": ("max", "i8mm"),
}


@cache
def _driver():
    folder = ROOT / "build" / "arm64"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "LLAMACORE_PYTHON": "OFF",
        "LLAMACORE_DRIVER": "ON",
    }
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())], check=True
    )
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    return folder / "driver"


def command(name):
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[name][0], _driver()]


class Emulated:
    """Has the operations of `_core.Cpu`."""

    def __init__(self, command, isa):
        self._process = subprocess.Popen([*command, isa], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        """Gives the program's exit status."""
        self._process.communicate()
        return self._process.returncode

    def _ask(self, rows, *parts):
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        words = (" ".join(map(str, p.shape)) if isinstance(p, np.ndarray) else str(p) for p in parts)
        self._process.stdin.write(f"{' '.join(words)}\n".encode() + b"".join(a.tobytes() for a in arrays))
        self._process.stdin.flush()
        answer = self._process.stdout.read(int(self._process.stdout.readline()))
        return np.frombuffer(answer, np.float32).reshape(rows, -1)

    def matmul(self, x, raw, format):
        return self._ask(len(x), "matmul", format, np.float32(x), raw)

    def glu(self, x, gate, up, format):
        return self._ask(len(x), "glu", format, np.float32(x), gate, up)

    def rms_norm(self, x, weight, epsilon):
        return self._ask(len(x), "rms_norm", x, np.array(weight, np.float32), epsilon)

    def attention(self, q, k, v, *, heads, kv_heads, scale, frequencies, size, keep, types):
        bits = ({"f16": 16, "q8_0": 8, "q4_0": 4}[kind] for kind in types)
        return self._ask(
            len(q),
            "attention",
            q,
            k,
            v,
            np.array(frequencies, float),
            heads,
            kv_heads,
            scale,
            size,
            keep,
            *bits,
        )

    def logits(self, path, tokens, threads, batch_size, weights="packed"):
        name = np.frombuffer(os.fsencode(path), np.uint8)
        return self._ask(len(tokens), "logits", name, np.int32(tokens), threads, batch_size, weights)
