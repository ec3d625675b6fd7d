"""GPUs and compilers that are wrong or short of memory, emulated, each in a process of its own."""

import json
import os
import subprocess
import sys

import metal_double
import pytest
from blocks import FORMATS
from faults import reporter
from scripts import script
from tiny_model import TinyModel

APPLE, AMD = "unified 32 apple7", "discrete 64 mac2"
ONE_TOKEN = "KERNEL matvec|SIMD 1|TOKENS 1\n"  # breaking just one variant spares compiling the others anew
NO_OPENCL = {"LLAMACORE_OPENCL_LIBRARY": "libmissing.so"}
COUNTER = """
    import ctypes
    import numpy as np
    double = ctypes.CDLL(os.environ["LLAMACORE_METAL_LIBRARY"])
    counter = lambda name: ctypes.c_long.in_dll(double, name)
    """


def broken(kernel, find, replace):
    return {"METAL_KERNEL": kernel, "METAL_FIND": find, "METAL_REPLACE": replace}


def mac(gpus=APPLE):
    return {"LLAMACORE_METAL_LIBRARY": metal_double.library(), "METAL_GPUS": gpus}


@pytest.fixture
def report(driver, tiny_file, tmp_path):
    return reporter(driver, tiny_file, tmp_path, **mac())


def only_warning(result):
    (warning,) = result["warnings"]
    assert warning.endswith(f"running on {result['device'] if result['layers'] else 'the CPU'}")
    return warning


@pytest.mark.parametrize("gpus", [AMD, "unified 8 mac2", "unified 16 apple7", "unified 32 none"])
def test_auto_takes_metal_without_a_word(report, gpus):
    result = report({"gpu_layers": 2}, METAL_GPUS=gpus)
    assert (result["device"], result["warnings"]) == (f"metal:0 (Emulated {gpus}), 2 of 2 layers", [])


def test_a_matrix_kernel_that_the_gpu_cannot_compile_costs_only_itself(report):
    fault = {"METAL_GPUS": "discrete 64 apple7", "METAL_REJECT": "KERNEL simd_matmul"}
    result = report({"gpu_layers": 2}, **fault)
    assert "SC compilation failure There is a call to an undefined label" in only_warning(result)
    assert (result["device"].startswith("metal"), result["layers"]) == (True, 2)
    assert "undefined label" in report({"device": "metal"}, **fault)["raised"]


def test_matrices_that_sum_in_another_order_are_used_and_declared(report):
    fault = broken("KERNEL simd_matmul", "int k = 0; k < 32; k += 8", "int k = 24; k >= 0; k -= 8")
    result = report({"device": "metal"}, **fault)
    assert result["device"].endswith("its batch: this device's kernels for F32 matmuls round differently")


def test_a_zero_length_array_at_head_size_64_steps_down(report, tmp_path):
    fault = broken("KERNEL attend", "SHARED uint places", "float rest[KEY_SIZE % 64]; SHARED uint places")
    path = TinyModel(head_size=64).write(tmp_path / "m.gguf")
    result = report({"gpu_layers": 2}, path, **fault | NO_OPENCL)
    assert ("error: zero size arrays" in only_warning(result), result["device"]) == (True, "cpu")
    result = report({"gpu_layers": 2}, **fault)  # other head sizes do not suffer
    assert (result["device"], result["warnings"]) == (f"metal:0 (Emulated {APPLE}), 2 of 2 layers", [])


@pytest.mark.parametrize(
    ("fault", "backend"),
    [
        (
            broken(ONE_TOKEN, "#define MAD metal::fma", "#define MAD (float)(half)metal::fma"),
            "metal",
        ),
        (
            broken("KERNEL simd_matmul", "MAD(w[t * THREADS + at]", "MAD((float)(half)w[t * THREADS + at]"),
            "metal",
        ),
        (broken("KERNEL attend", "sum += scratch[p * V", "sum = (half)sum + (half)scratch[p * V"), "opencl"),
        (broken("KERNEL norm", "sum = MAD(x, ", "sum = (half)MAD(x, "), "opencl"),
    ],
    ids=["generation", "prompts", "attention", "norms"],
)
def test_half_precision_sums_are_caught_before_any_text(report, fault, backend):
    result = report({"gpu_layers": 2}, **fault)
    assert "differ from the CPU's" in only_warning(result)
    assert (result["device"].partition(":")[0], result["layers"]) == (backend, 2)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (broken("KERNEL simd_matmul", "      BARRIER;\n      if (strip", "if (strip"), "differ from"),
        (broken("KERNEL simd_matmul", "id / SIMD_WIDTH", "id / 32"), "went different ways"),
        (broken("KERNEL simd_matmul", "s), THREADS)", "s), 99 * THREADS)"), "outside the group"),
        (broken(ONE_TOKEN, "= x[d][t] * factors[d]", "= SIMD_SWAP(1.0F, 64)"), "past its SIMD group"),
        (broken(ONE_TOKEN, "  BARRIER;\n  if (id <", "  if (id < 64) BARRIER;\n  if (id <"), "only some"),
        (broken(ONE_TOKEN, "totals[id] = sum_", "((GLOBAL float*)totals)[id] = sum_"), "address space"),
        (broken(ONE_TOKEN, "  int share;", "  int share, more;"), "size of a struct"),
        ({"METAL_THREADS": "128"}, "needs groups of 256 threads, and may have 128"),
        ({"METAL_GPUS": "unified 4 apple7"}, "SIMD groups of 4"),
        ({"METAL_GPUS": "unified 32 old"}, "needs macOS 11"),
        ({"METAL_GPUS": ""}, "finds no GPU"),
        ({"LLAMACORE_METAL_LIBRARY": "libm.so.6"}, "objc_msgSend is missing"),
    ],
)
def test_each_check_can_fail(report, fault, words):
    """The emulator's checks of a kernel, and then the back end's checks of a GPU."""
    assert words in report({"device": "metal"}, **{"METAL_GPUS": "discrete 64 apple7"} | fault)["raised"]


def test_the_emulated_runtime_s_checks_can_fail():
    code = f"import ctypes; ctypes.CDLL({metal_double.library()!r}).sel_registerName(b'nmae')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "an unknown selector" in done.stderr) == (-6, True), done.stderr


def test_the_working_set_and_the_largest_buffer_are_respected(report, heavy_file):
    result = report({"device": "metal"}, heavy_file, METAL_WORKING_SET=str(12 << 20))
    assert result["device"].endswith(
        "2 of 4 layers; the embedding and layers 0-1 on the CPU: no room on the device"
    )
    assert report({"device": "metal"}, heavy_file, METAL_LARGEST=str(1 << 20))["layers"] == 4
    assert "largest buffer" in report({"device": "metal"}, heavy_file, METAL_LARGEST=str(1 << 19))["raised"]


@pytest.mark.parametrize("gpus", [APPLE, AMD])
def test_one_copy_of_the_weights_one_command_buffer_a_step_and_no_leak(heavy_file, gpus):
    code = """
    def use():
        with llamacore.Model(path, device="metal") as model:
            loaded = [counter(name).value for name in ("most_shared_bytes", "private_bytes")]
            context = llamacore.Context(model)
            context.eval([5] * 3)
            before = counter("commits").value
            for tokens in ([7], [8], [9] * 20):
                context.eval(tokens)
            return *loaded, counter("commits").value - before
    print(*use())
    live = counter("live_objects").value
    use()
    print(counter("live_objects").value - live)
    """
    shared, private, commits, leaked = map(int, script(COUNTER + code, heavy_file, **mac(gpus)).split())
    held, beside = (shared, private) if gpus == APPLE else (private, shared)
    assert (0.95 < held / heavy_file.stat().st_size < 1.1, beside < 3 << 20) == (True, True), (held, beside)
    assert (commits, leaked) == (3, 0)


@pytest.mark.parametrize("gpus", [APPLE, AMD])
def test_a_failed_command_buffer_is_an_error_wherever_it_falls_and_nothing_is_lost(tiny_file, gpus):
    """The run has a first step, a prompt of several command buffers, a fork, and a cache that grows."""
    code = """
    def run(failing):
        errors = []
        def retried(call):
            try:
                return call()
            except llamacore.DeviceError as error:
                errors.append(str(error))
                return call()
        context = llamacore.Context(llamacore.Model(path, device="metal", context_size=600))
        first = counter("commits").value
        counter("failing_commit").value = first + failing
        retried(lambda: context.eval([5, 6, 7]))
        fork = context.fork()
        retried(lambda: fork.eval(list(range(5, 205)) * 2 + [9] * 130))
        logits = [retried(lambda: each.eval([8])) for each in (fork, context)]
        counter("failing_commit").value = 0
        return np.array(logits), errors, counter("commits").value - first
    expected, _, commits = run(0)
    for failing in range(1, commits + 1):
        logits, errors, _ = run(failing)
        assert errors == ["Metal could not finish its work: Caused GPU Timeout Error"], (failing, errors)
        assert np.allclose(logits, expected, atol=1e-4), failing
    print(commits > 8)
    """
    assert script(COUNTER + code, tiny_file, **mac(gpus)) == "True\n"


def test_a_command_buffer_without_memory_is_an_out_of_memory_error(tiny_file):
    code = """
    model = llamacore.Model(path, device="metal")
    context = llamacore.Context(model)
    counter("failure_code").value, counter("failing_commit").value = 8, counter("commits").value + 1
    try:
        context.eval([5, 6])
    except llamacore.LlamacoreError as error:
        print(type(error).__name__, len(model.generate("a", max_tokens=2, ignore_eos=True).tokens))
    """
    assert script(COUNTER + code, tiny_file, **mac()) == "OutOfMemoryError 2\n"


def test_an_interrupted_step_keeps_no_memory(heavy_file):
    code = """
    import gc, signal
    with llamacore.Model(path, device="metal") as model:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            llamacore.Context(model).eval([5] * 300)
        except KeyboardInterrupt:
            print("interrupted")
    gc.collect()
    print(counter("shared_bytes").value)
    """
    assert script(COUNTER + code, heavy_file, **mac()).split() == ["interrupted", "0"]


def test_threads_share_a_device_and_none_takes_another_s_failure_for_success(tiny_file):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    def run(model):
        context, errors = llamacore.Context(model), 0
        while len(context) < 60:
            try:
                logits = context.eval([5 + len(context)])
            except llamacore.DeviceError:
                errors += 1
            if len(context) % 7 == 1 and errors < len(context) // 7:
                counter("failing_commit").value = counter("commits").value + 1
        return logits, errors
    models = [llamacore.Model(path, device="metal") for _ in range(3)]
    expected = llamacore.Context(models[0]).eval(list(range(5, 65)))
    results = list(ThreadPoolExecutor(3).map(run, models))
    print(all(np.allclose(logits, expected, atol=0.01) for logits, _ in results))
    print(sum(errors for _, errors in results) > 5)
    """
    assert script(COUNTER + code, tiny_file, **mac()) == "True\nTrue\n"


def test_a_forked_child_cannot_use_the_device_and_both_exit_cleanly(tiny_file):
    code = """
        model = llamacore.Model(path, device="metal")
        stream = model.stream("abc", max_tokens=10**6, ignore_eos=True)
        next(stream)
        if os.fork() == 0:
            try:
                model.generate("abc")
            except llamacore.DeviceError as error:
                print("forked" in str(error))
            sys.exit()
        print(os.wait()[1], len(model.generate("abc", max_tokens=3, ignore_eos=True).tokens))
        """
    assert script(code, tiny_file, **mac()).split() == ["True", "0", "3"]


def test_the_self_test_s_report():
    def info(*flags, **environment):
        command = [sys.executable, "-m", "llamacore", "info", "--self-test", *flags]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | mac() | environment)

    good, bad = info("--json"), info(METAL_REJECT="KERNEL simd_matmul")
    checks = dict(json.loads(good.stdout)["self_test"]["metal:0"])
    assert (good.returncode, set(checks.values())) == (0, {None})
    assert {"Q4_K matmuls (SIMD matrices)", "experts"} < set(checks)
    assert (bad.returncode, bad.stderr) == (1, "llamacore: error: the self-test of metal:0 found faults\n")
    assert f"metal:0 (Emulated {APPLE}), macOS (emulated)" in bad.stdout
    assert bad.stdout.count("FAILED") == bad.stdout.count("undefined label") == len(FORMATS)
    assert f"passed: tiles: {len(FORMATS)}" in bad.stdout


def test_kernels_are_counted_while_they_compile_and_only_then(tiny_file):
    code = """
    import contextlib, io, re, llamacore.progress
    llamacore.progress._PATIENCE = 0
    for _ in "12":
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            llamacore.Model(path, device="metal", progress=True)
        print(bool(re.search("compiling kernels: [1-9]", shown.getvalue())))
    """
    assert script(code, tiny_file, **mac()).split() == ["True", "False"]
