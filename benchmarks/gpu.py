"""Published shapes on a GPU, through `llamacore bench`, with the memory that NVIDIA's driver reports."""

import json
import os
import shutil
import subprocess
import sys
import time

from files import model_file

# The model, the kernels, and what `bench` gets.
RUNS = [
    ("7B-Q4_0", "auto", "-p 512 -n 128"),
    ("qwen3-8B-Q4_K_M", "auto", "-p 512 -n 128"),
    ("qwen3-8B-Q4_K_M", "auto", "-p 512 -n 128 -d 16384"),
    ("qwen3-8B-Q4_K_M", "auto", "-p 0 -n 128 -np 32"),
    ("gemma3-4B-Q4_K_M", "auto", "-p 512 -n 128"),
    ("qwen3moe-30B-Q4_K_M", "auto", "-p 512 -n 128"),
    ("qwen35-9B-Q4_K_M", "auto", "-p 512 -n 128"),
    ("7B-Q4_0", "portable", "-p 512 -n 128"),
]


def used_bytes() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20


def run(model: str, kernels: str, flags: str) -> list[dict]:
    command = [sys.executable, "-m", "llamacore", "bench", "-m", model_file(model), "-dev", "opencl"]
    environment = os.environ | {"LLAMACORE_KERNELS": kernels}
    peak = before = used_bytes()
    with subprocess.Popen(
        [*command, "-o", "json", *flags.split()], stdout=subprocess.PIPE, env=environment
    ) as job:
        while job.poll() is None:
            peak = max(peak, used_bytes())
            time.sleep(0.3)
        rows = json.loads(job.communicate()[0])
    return [row | {"beyond": peak - before - row["model_size"]} for row in rows]


def main() -> None:
    print("| model | kernels | work | tokens a second | MB beyond the weights |")
    print("| --- | --- | --- | --: | --: |")
    for model, kernels, flags in RUNS:
        for row in run(model, kernels, flags):
            rate = f"{row['avg_ts']:,.0f} ± {row['stddev_ts']:,.0f}"
            beyond = f"{row['beyond'] / 1e6:.0f}" if shutil.which("nvidia-smi") else ""
            print(f"| {model} | {kernels} | {row['test']} | {rate} | {beyond} |", flush=True)
    print(row["devices"])


if __name__ == "__main__":
    main()
