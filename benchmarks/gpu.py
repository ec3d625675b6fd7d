"""Published shapes on a GPU, through `llamacore bench`, with the memory that NVIDIA's driver reports."""

import argparse
import json
import shutil
import subprocess
import sys
import time

from files import model_file

# The model, and what `bench` gets.
RUNS = [
    ("7B-Q4_0", "-p 512 -n 128"),
    ("qwen3-8B-Q4_K_M", "-p 512 -n 128"),
    ("qwen35-9B-Q4_K_M", "-p 512 -n 128"),
    ("qwen3moe-30B-Q4_K_M", "-p 512 -n 128"),
    ("gemma3-4B-Q4_K_M", "-p 512 -n 128"),
    ("qwen3-8B-Q4_K_M", "-p 512 -n 128 -d 16384"),
    ("qwen3-8B-Q4_K_M", "-p 0 -n 128 -np 32"),
    ("qwen3-8B-IQ3_XXS", "-p 512 -n 128"),
    ("qwen3moe-30B-Q4_K_M", "-p 4096 -n 128 --gpu-bytes 8G -t 16"),
]


def used_bytes() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20


def run(model: str, device: str, flags: str) -> list[dict]:
    command = [sys.executable, "-m", "llamacore", "bench", "-m", model_file(model), "-dev", device]
    peak = before = used_bytes()
    with subprocess.Popen([*command, "-o", "json", "-r", "3", *flags.split()], stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            peak = max(peak, used_bytes())
            time.sleep(0.3)
        rows = json.loads(job.communicate()[0])
    return [row | {"beyond": peak - before - row["model_size"]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cuda", "opencl"])
    devices = parser.parse_args().devices
    print("| model | flags | device | work | tokens a second | MB beyond the weights |")
    print("| --- | --- | --- | --- | --: | --: |")
    for model, flags in RUNS:
        for device in devices:
            for row in run(model, device, flags):
                rate = f"{row['avg_ts']:,.0f} ± {row['stddev_ts']:,.0f}"
                beyond = f"{row['beyond'] / 1e6:.0f}" if shutil.which("nvidia-smi") else ""
                print(f"| {model} | {flags} | {device} | {row['test']} | {rate} | {beyond} |", flush=True)
    print(row["devices"])


if __name__ == "__main__":
    main()
