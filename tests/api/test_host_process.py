"""Living inside someone else's program: threads, signals, forks, exits and limits."""

import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scripts import script

import llamacore
from llamacore import Context, Model
from llamacore.hardware import memory

LONG = {"max_tokens": 200, "ignore_eos": True}
ENDLESS = {"max_tokens": 10**9, "ignore_eos": True, "overflow": "shift"}
SLOW_PROMPT = [100] * 8000  # many seconds of SmolLM2


def test_threads_share_a_model(tiny):
    def generate(seed):
        return tiny.generate(f"prompt {seed}", seed=seed, **LONG)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(12))) == [generate(seed) for seed in range(12)]


def test_threads_on_one_context_get_right_results_or_an_error(tiny):
    context = Context(tiny)

    def append(token):
        try:
            return context.eval([token] * 20) is not None
        except RuntimeError as error:
            return "in use" not in str(error)

    with ThreadPoolExecutor(4) as pool:
        appended = sum(pool.map(append, range(60)))
    assert len(context) == 20 * appended > 0
    assert np.array_equal(context.eval([1]), Context(tiny).eval(context.tokens))


def test_closing_the_model_in_the_middle_of_a_call(smol):
    model = Model(smol.path, batch_size=8000)
    threading.Timer(0.2, model.close).start()
    with pytest.raises(ValueError, match="closed"):
        Context(model).eval(SLOW_PROMPT[:2000])


def test_another_thread_closes_a_stream_in_mid_prompt(smol):
    context = Context(smol)
    stream = context.stream(SLOW_PROMPT)
    threading.Timer(0.2, stream.close).start()
    assert (list(stream), stream.result.finish_reason) == ([], "cancelled")
    assert len(context._state.sequence) < 4000


@pytest.fixture
def alarm():
    def set_alarm(handler, delay=0.2):
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, delay)

    yield set_alarm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def test_ctrl_c_abandons_a_step_and_leaves_the_context_usable(smol, alarm):
    model = Model(smol.path, batch_size=8000)
    context, computed = Context(model), []

    def interrupt():
        computed.append(len(context._state.sequence))
        raise KeyboardInterrupt

    context.eval([1, 2])
    alarm(interrupt)
    with pytest.raises(KeyboardInterrupt):
        context.eval(SLOW_PROMPT[:2000])
    assert computed == [2]  # the handler ran inside the one step, not after it
    assert np.array_equal(context.eval([3]), Context(smol).eval([1, 2, 3]))


def test_a_signal_handler_may_close_a_stream_but_not_start_a_step(smol, alarm):
    stream = smol.stream(SLOW_PROMPT)
    alarm(stream.close)
    assert stream.result.finish_reason == "cancelled"
    alarm(lambda: Context(smol).eval([1]))
    with pytest.raises(RuntimeError, match="signal handler"):
        smol.generate(SLOW_PROMPT)


def test_an_idle_model_sleeps(tiny):
    tiny.generate("a", **LONG)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.01


def test_the_callers_float_mode_is_left_alone(tiny):
    tiny.generate("a", **LONG)
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_both_sides_of_a_fork_generate_the_same(tiny_file):
    out = script(
        f"""
        model = llamacore.Model(path, threads=3)
        expected = model.generate("a", seed=1, **{LONG})
        threading.Thread(target=lambda: model.generate("b", **{ENDLESS}), daemon=True).start()
        for use in (True, False, True):
            time.sleep(0.03)
            if os.fork() == 0:
                sys.exit(int(use and model.generate("a", seed=1, **{LONG}) != expected))
            print(os.wait()[1], model.generate("a", seed=1, **{LONG}) == expected)
        """,
        tiny_file,
    )
    assert out == "0 True\n" * 3


def test_exit_with_open_streams_and_busy_threads(tiny_file):
    code = f"""
        model = llamacore.Model(path)
        stream = model.stream("a", **{ENDLESS})
        next(stream)
        for _ in range(2):
            threading.Thread(target=lambda: model.generate("b", **{ENDLESS}), daemon=True).start()
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)  # so that the threads come back while the interpreter is going down
        slow = Slow()
        time.sleep(0.1)
        print("done")
        """
    assert script(code, tiny_file) == "done\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("weights", ["packed", "mapped"])
def test_mlock_locks_or_names_the_limit(tiny_file, weights):
    code = """
        import resource
        model = llamacore.Model(path, mlock=True, weights=sys.argv[2])
        print(int(open("/proc/self/status").read().split("VmLck:")[1].split()[0]) * 1024)
        data = os.memfd_create("model")
        os.write(data, open(path, "rb").read())
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        if os.geteuid() == 0:
            os.seteuid(65534)  # root may pass the limit
        try:
            file = llamacore._core.Gguf(f"/proc/self/fd/{data}".encode())
            packs = lambda size, _: (size if sys.argv[2] == "packed" else 0, False)
            llamacore._core.Engine(
                file, isa="scalar", threads=1, lock=True, cache_bytes=1, packs=packs, progress=id
            )
        except llamacore.OutOfMemoryError as error:
            print(error)
        """
    locked, message = script(code, tiny_file, weights).splitlines()
    assert int(locked) > 0.9 * tiny_file.stat().st_size
    assert "RLIMIT_MEMLOCK is 4096 bytes" in message


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_the_system_refuses_is_an_error(smol):
    code = """
        import resource
        context = llamacore.Context(llamacore.Model(path, batch_size=8000))
        expected = context.eval([1])
        size = int(open("/proc/self/status").read().split("VmSize:")[1].split()[0]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (size + (50 << 20), -1))
        try:
            context.eval([1] * 8000)
        except llamacore.OutOfMemoryError as error:
            context.truncate(0)
            print(error, (context.eval([1]) == expected).all())
        """
    assert script(code, smol.path).endswith("bytes of memory True\n")


def test_weights_that_do_not_fit_are_mapped_or_refused(tiny_file, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 200_000)
    assert "mapped" in repr(Model(tiny_file))
    with pytest.raises(llamacore.OutOfMemoryError, match="200000 are free"):
        Model(tiny_file, weights="packed")


def test_importing_is_light_and_silent(tiny_file):
    code = 'print(*{"gguf", "huggingface_hub", "jinja2", "tokenizers", "torch", "tqdm"} & set(sys.modules))'
    assert script(f"from llamacore import *; {code}", tiny_file) == "\n"


def test_public_names_are_listed_at_once_and_load_on_first_use(tiny_file):
    code = """
        print(set(llamacore.__all__) - set(dir(llamacore)), "llamacore.model" in sys.modules)
        print(llamacore.Model.__module__, "llamacore.prepare" in sys.modules)
        print(llamacore.kernels.__name__, hasattr(llamacore, "Modle"))
        """
    assert script(code, tiny_file) == "set() False\nllamacore.model False\nllamacore.kernels False\n"


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.skipif("avx2" not in llamacore.system_info()["instruction_sets"], reason="needs an x86-64 build")
def test_a_processor_without_avx2(tiny_file, monkeypatch):
    code = """
        logits = llamacore.Context(llamacore.Model(path)).eval(range(9))
        print(llamacore.system_info()["isa"], logits.tobytes().hex())
        """
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # or numpy may use AVX2 itself
    emulated = script(code, tiny_file, prefix=["qemu-x86_64", "-cpu", "Nehalem"])
    monkeypatch.setenv("LLAMACORE_ISA", "scalar")
    assert emulated == script(code, tiny_file)
    assert emulated.startswith("scalar ")


@pytest.mark.parametrize(
    "action", ["stream.close()", "model.generate([1], max_tokens=2)", "os.fork() or os._exit(0)"]
)
@pytest.mark.parametrize("main_waits", [False, True])
def test_signal_handlers_never_deadlock(smol, action, main_waits):
    code = f"""
        import signal
        model = llamacore.Model(path, threads=1, weights="mapped")
        stream = model.stream([5] * 200, max_tokens=1)
        def handler(*_):
            try:
                {action}
            except RuntimeError as error:
                assert "signal handler" in str(error)
            print("handled")
            os._exit(0)
        signal.signal(signal.SIGALRM, handler)
        threading.Timer(0.05 * (not {main_waits}), lambda: stream.result).start()
        time.sleep(0.05 * {main_waits})
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        model.generate([7] * 2000)
        """
    assert script(code, smol.path, prefix=["env", "PYTHONUNBUFFERED=1"]) == "handled\n"


def test_a_forked_child_cannot_hang_on_another_threads_stream(tiny_file):
    code = f"""
        with llamacore.Model(path).stream("a", **{ENDLESS}) as stream:
            threading.Thread(target=lambda: stream.result).start()
            time.sleep(0.1)
            if os.fork() == 0:
                try:
                    stream.result
                except RuntimeError as error:
                    print(error)
            else:
                os.wait()
        """
    assert "forked" in script(code, tiny_file)


def test_an_interrupt_at_any_moment_leaves_the_context_usable(tiny, alarm):
    context, expected = Context(tiny), Context(tiny).generate("ab", seed=1, max_tokens=3)
    armed, interrupts = [], 0

    def interrupt():  # Python may run a handler well after its signal, when the calls below are over
        if armed:
            raise armed.pop()

    for delay in np.linspace(1e-6, 1e-3, 400):
        try:
            armed.append(KeyboardInterrupt)
            alarm(interrupt, delay)
            context.eval([1])
            context.generate("abc", max_tokens=2)
            armed.clear()
        except KeyboardInterrupt:
            interrupts += 1
        assert context.generate("ab", seed=1, max_tokens=3).tokens == expected.tokens
    assert interrupts
