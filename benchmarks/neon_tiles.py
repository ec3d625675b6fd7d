"""What llvm-mca makes of the NEON prompt tiles. It is a model of a core, and no measurement.

Needs Debian's g++-aarch64-linux-gnu and llvm-19.
"""

import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "csrc"
FLAGS = "-std=c++20 -O3 -w -ffp-contract=off -fno-schedule-insns -march=armv8.2-a+dotprod+i8mm"
OWN_FLAGS = {"dotprod": ["-fno-tree-ter", "-frename-registers"], "i8mm": []}  # as in CMakeLists.txt
CORES = {"dotprod": ["neoverse-n1", "neoverse-n2", "neoverse-v2"], "i8mm": ["neoverse-n2", "neoverse-v2"]}
RUNS = {"Q4_0": 1, "Q4_K": 8}  # of the inner loop, in a block


def tile(isa: str, format: str) -> list[str]:
    """The instructions for one block of the largest tile, with the inner loop written out."""
    source = f'#define LLAMACORE_ISA_HEADER "cpu/isa/{isa}.h"\n#include "cpu/kernels/quant_matmul.h"\n'
    source += f"void* kept = (void*)llamacore::QuantMatmul<llamacore::{format}>::multiply;"
    command = [
        "aarch64-linux-gnu-g++",
        *FLAGS.split(),
        *OWN_FLAGS[isa],
        f"-I{SOURCES}",
        "-S",
        "-xc++",
        "-",
        "-o-",
    ]
    assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    body = max(re.findall(r"^_Z\S*4tileILi(\d)\S*:$(.*?)\.cfi_endproc", assembly, re.M | re.S))[1]
    lines = [line.strip() for line in body.splitlines()]
    jumps = [(line.split()[-1] + ":", end) for end, line in enumerate(lines) if re.match(r"b\S*\s+\.L", line)]
    loops = [(lines.index(label), end) for label, end in jumps if lines.index(label) < end]
    (start, end), (first, last) = (pick(loops, key=lambda loop: loop[1] - loop[0]) for pick in (max, min))
    block = lines[start:first] + lines[first:last] * RUNS[format] + lines[last:end]
    return [line for line in block if not re.match(r"\.|b\S*\s+\.L|#|//|$", line)]


def cycles(lines: list[str], core: str) -> float:
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=20"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 20


def main() -> None:
    print("| instructions | format | stack accesses | core | share of the peak of `sdot` |")
    print("| --- | --- | --: | --- | --: |")
    independent = [f"sdot v{i % 24}.4s, v30.16b, v31.4b[0]" for i in range(480)]
    for isa, cores in CORES.items():
        for format in RUNS:
            lines = tile(isa, format)
            dots = sum(line.startswith("sdot") + 2 * line.startswith("smmla") for line in lines)
            spills = sum("[sp" in line for line in lines)
            for core in cores:
                share = dots * cycles(independent, core) / len(independent) / cycles(lines, core)
                print(f"| {isa} | {format} | {spills} | {core} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
