"""A device that shares the host's memory, as PoCL does, and the memory that its KV cache holds."""

import pytest
from scripts import script
from tiny_model import TinyModel

MIB = 1 << 20
# Only the kernel's report of free memory is replaced.
PRELUDE = """
    import pathlib
    import numpy as np
    from llamacore import _core

    def with_free(free, **options):
        read = pathlib.Path.read_bytes
        report = f"MemAvailable: {free // 1024} kB".encode()
        pathlib.Path.read_bytes = lambda self: report if self.name == "meminfo" else read(self)
        return llamacore.Model(path, device="opencl", **options)
    """


@pytest.mark.parametrize(("free", "layers"), [(50 * MIB, 4), (12 * MIB, 2)])
def test_weights_and_cache_are_taken_from_what_the_host_can_spare(heavy_file, free, layers):
    code = """
    model = with_free(int(sys.argv[2]))
    model.generate("a", max_tokens=2)
    print(model.device.gpu_layers, model._runtime.engine.core.cache_bytes)
    """
    placed, budget = map(int, script(PRELUDE + code, heavy_file, free, LLAMACORE_GEMM="own").split())
    assert 0 < placed <= layers
    assert 0 < budget <= free - placed * 3 * MIB


def test_the_page_pool_gives_back_what_a_long_context_took(tmp_path):
    path = TinyModel(heads=1, kv_heads=1, head_size=256).write(tmp_path / "m.gguf")  # 2 KiB for each token
    code = """
    model = with_free(4 << 20)
    gpu = _core.Gpu("opencl", 0, cache_folder=b"", isa="scalar", threads=1, tuned=False, library=False)
    core = model._runtime.engine.core

    def sequence(tokens):
        made = core.new_sequence(1 << 20, 0, ("f16", "f16"))
        made.reserve(tokens)
        return made

    start = gpu.used_bytes
    long = sequence(768)
    held = gpu.used_bytes - start
    del long
    print(held, gpu.used_bytes - start)

    context, twin = llamacore.Context(model), llamacore.Context(with_free(1 << 30))
    context.eval([5, 6, 7]), twin.eval([5, 6, 7])
    start = gpu.used_bytes
    sequence(768)
    print(int(np.array_equal(context.eval([8]), twin.eval([8]))), gpu.used_bytes - start)
    """
    held, left, same, kept = map(int, script(PRELUDE + code, path, LLAMACORE_GEMM="own").split())
    assert (held >= 1.5 * MIB, left, same) == (True, 0, 1)
    assert kept < MIB / 2


@pytest.mark.parametrize("prompt", [[], [5, 6, 7]])
def test_a_page_pool_that_cannot_grow_keeps_nothing_of_the_attempt(driver, tmp_path, prompt):
    path = TinyModel(heads=1, kv_heads=1, head_size=256).write(tmp_path / "m.gguf")
    code = f"""
    model = with_free(8 << 20, cache_bytes=1 << 30)
    gpu = _core.Gpu("opencl", 0, cache_folder=b"", isa="scalar", threads=1, tuned=False, library=False)
    context, twin = llamacore.Context(model), llamacore.Context(with_free(8 << 20))
    for each in (context, twin) if {prompt} else ():
        each.eval({prompt})
    start = gpu.used_bytes
    try:
        model._runtime.engine.core.new_sequence(1 << 20, 0, ("f16", "f16")).reserve(4096)
    except llamacore.OutOfMemoryError:
        print(gpu.used_bytes - start, np.array_equal(context.eval([8]), twin.eval([8])))
    """
    # Each of the two layers asks for 4 MiB.
    settings = {"LLAMACORE_OPENCL_LIBRARY": driver, "BUDGET": str(6 * MIB), "LLAMACORE_GEMM": "own"}
    assert script(PRELUDE + code, path, **settings).split() == ["0", "True"]
