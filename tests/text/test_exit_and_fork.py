"""Constraints and tokenizers leave the process able to exit and to fork, whatever its other threads do."""

import os
import signal
import subprocess
import sys

import pytest
from scripts import script

RUNS = int(os.environ.get("LLAMACORE_TEST_RUNS", "4"))  # a race shows in a fifth of the runs or more

# Each schema is new, so that most of the time goes into compiling.
LOOP = """
import itertools, os, random, signal, sys, threading, time, llamacore
model, started = llamacore.Model(sys.argv[1], threads=1), threading.Event()
def constrained(name):
    schema = {"properties": {f"{name} {i}": {"type": "integer"} for i in range(20)}}
    return model.generate([{"role": "user", "content": "x"}], schema=schema, max_tokens=3)
def loop():
    for count in itertools.count():
        constrained(count)
        started.set()
def pause():
    started.wait()
    time.sleep(random.Random(sys.argv[2]).random() / 50)
"""


def run(program, path, seed):
    command = [sys.executable, "-W", "ignore", "-c", program, path, str(seed)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60 + RUNS)
    return done.returncode, done.stdout + done.stderr


def test_exit_while_a_daemon_thread_generates(tiny_file):
    program = LOOP + "threading.Thread(target=loop, daemon=True).start(); pause()"
    assert [run(program, tiny_file, seed) for seed in range(RUNS)] == [(0, "")] * RUNS


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_exit_after_ctrl_c(tiny_file):
    program = f"""{LOOP}
threading.Thread(target=lambda: (pause(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    loop()
except KeyboardInterrupt:
    pass
"""
    assert [run(program, tiny_file, seed) for seed in range(RUNS)] == [(0, "")] * RUNS


def test_an_exit_handler_can_still_use_the_model(tiny_file):
    handler = "import atexit; atexit.register(lambda: print(constrained('last').finish_reason))"
    program = handler + LOOP + "threading.Thread(target=loop, daemon=True).start(); pause()"
    assert run(program, tiny_file, 0) in [(0, "length\n"), (0, "stop\n")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_compiles_schemas(tiny_file):
    """The first forks come while that thread still imports the libraries."""
    program = f"""{LOOP}
threading.Thread(target=loop, daemon=True).start()
for _ in range({max(RUNS, 10)}):
    time.sleep(0.01)
    if not os.fork():
        signal.alarm(30)
        constrained("child")
        os._exit(0)
    assert os.wait()[1] == 0
"""
    assert run(program, tiny_file, 0) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize("spare", [200, 245])
def test_a_schema_without_the_memory_to_compile_it_is_an_error(tiny_file, spare):
    program = """
        import resource
        model = llamacore.Model(path)
        model.generate("x", max_tokens=1)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        usual = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[2]) << 20), usual[1]))
        try:
            model.generate("x", schema={"const": 1})
        except llamacore.OutOfMemoryError as error:
            print("ulimit" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, usual)
        print(model.generate("x", schema={"const": 1}).parsed)
    """
    assert script(program, tiny_file, spare) == "True\n1\n"
