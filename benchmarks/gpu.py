"""Published shapes on a GPU.

table   `llamacore bench` on each, with the memory that NVIDIA's driver reports
use     what sampling and streaming keep of those rates, and the time to the first token
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from statistics import median

from files import FOLDER, model_file
from shapes import write_random

import llamacore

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
    ("glm-flash-4B-Q4_K_M", "-p 512 -n 128"),
    ("granite-h-1B-Q4_K_M", "-p 512 -n 128"),
    ("lfm2-1.2B-Q4_K_M", "-p 512 -n 128"),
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


def table(devices: list[str]) -> None:
    print("| model | flags | device | work | tokens a second | MB beyond the weights |")
    print("| --- | --- | --- | --- | --: | --: |")
    for model, flags in RUNS:
        for device in devices:
            for row in run(model, device, flags):
                rate = f"{row['avg_ts']:,.0f} ± {row['stddev_ts']:,.0f}"
                beyond = f"{row['beyond'] / 1e6:.0f}" if shutil.which("nvidia-smi") else ""
                print(f"| {model} | {flags} | {device} | {row['test']} | {rate} | {beyond} |", flush=True)
    print(row["devices"])


def use(device: str) -> None:
    path = FOLDER / "qwen3-8B-with-vocabulary.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write_random(path, "qwen3-8B", vocabulary=True)
    first = f"import llamacore; llamacore.Model({str(path)!r}, device={device!r}).generate([1], max_tokens=1)"
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            start = time.perf_counter()
            settings = {"LLAMACORE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, "-c", first], env=os.environ | settings, check=True)
            print(
                f"| {device} | first token with {state} cache | {time.perf_counter() - start:.1f} s |",
                flush=True,
            )

    with llamacore.Model(path, device=device) as model:
        options = {"max_tokens": 128, "ignore_eos": True, "draft": None}
        calls = {
            ("`stream`", 1): lambda: list(model.stream([1], **options)),
            ("`generate_many` of 32", 32): lambda: model.generate_many([[i] for i in range(32)], **options),
        }
        for (name, sequences), call in calls.items():
            rates = []
            for _ in range(5):
                start = time.perf_counter()
                call()
                rate = 128 * sequences / (time.perf_counter() - start)
                bench = llamacore.bench(model, generate=128, parallel=sequences, repetitions=1)
                rates.append((rate, rate / bench["avg_ts"]))
            rate, share = map(median, zip(*rates, strict=True))
            print(
                f"| {device} | {name} | {rate:,.0f} tokens a second, {share:.0%} of the bench's |", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["table", "use"])
    parser.add_argument("devices", nargs="*", default=["cuda", "opencl"])
    options = parser.parse_args()
    if options.what == "table":
        table(options.devices)
    else:
        for device in options.devices:
            use(device)


if __name__ == "__main__":
    main()
