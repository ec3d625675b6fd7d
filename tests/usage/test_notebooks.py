"""In a real Jupyter kernel."""

import sys
import threading
from importlib.util import find_spec

import pytest
from manual import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
jupyter = pytest.importorskip("jupyter_client.manager")
if not all(map(find_spec, ("ipykernel", "ipywidgets", "matplotlib"))):
    pytest.skip("needs the `examples` extra", allow_module_level=True)

WIDGET = "application/vnd.jupyter.widget-view+json"
WORK = """
model.generate_many(["a", "b"], max_tokens=2)
llamacore.perplexity(model, "ab" * 16, context=16);
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = jupyter.start_new_kernel()

    def run(self, code, on_print=lambda: None):
        """Returns the cell's text by stream, with its rich "data" and the name of its "error"."""
        cell = {"stdout": "", "stderr": "", "data": [], "error": None}

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                cell[content["name"]] += content["text"]
                on_print()
            elif kind in ("display_data", "execute_result"):
                cell["data"].append(content["data"])
            elif kind == "error":
                cell["error"] = content["ename"]

        self.client.execute_interactive(code, output_hook=collect, stop_on_error=False, timeout=60)
        return cell


def printed(text):
    return {"stdout": text, "stderr": "", "data": [], "error": None}


@pytest.fixture(scope="module", autouse=True)
def private_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        yield
    sys.modules.pop(
        "ipykernel", None
    )  # or later tests, whose output is captured, would seem to be in a notebook


@pytest.fixture(scope="module")
def kernel(tiny_file):
    kernel = Kernel()
    try:
        assert not kernel.run(f"import asyncio, sys, llamacore; path = {str(tiny_file)!r}")["error"]
        assert not kernel.run("model = llamacore.Model(path)")["error"]
        # Python 3.11 can interrupt a loop at a jump without a line number, which IPython fails to show.
        assert not kernel.run("%xmode Minimal")["error"]
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_bars_are_widgets(kernel):
    cell = kernel.run(WORK)
    assert [data["text/plain"].partition(":")[0] for data in cell["data"] if WIDGET in data] == [
        "generating",
        "Perplexity",
    ]
    assert cell | {"data": []} == printed("")


def test_bars_are_text_without_ipywidgets(kernel):
    kernel.run("import ipywidgets; sys.modules['ipywidgets'] = None")
    cell = kernel.run(WORK)
    kernel.run("sys.modules['ipywidgets'] = ipywidgets")
    assert "generating: 100%" in cell["stderr"]
    assert {line.partition(":")[0] for line in cell["stderr"].splitlines() if line} == {
        "generating",
        "Perplexity",
    }
    assert cell | {"stderr": ""} == printed("")


def test_results_show_as_cards(kernel):
    cell = kernel.run("display(model); model.generate('a', max_tokens=3)")
    assert [">Model<" in data["text/html"] for data in cell["data"]] == [True, False]
    assert "finish reason" in cell["data"][1]["text/html"]


@pytest.mark.parametrize(
    "work",
    [
        "model.generate('a', **endless)",
        "model.generate_many(['a', 'b'], progress=False, **endless)",
        "for piece in chat.stream('a', **endless): pass",
        "await chat.asend('a', **endless)",
        "async for piece in model.astream('a', **endless): pass",
    ],
)
def test_an_interrupt_leaves_the_model_usable(kernel, tiny, work):
    kernel.run("chat, endless = model.chat(), dict(max_tokens=10**9, ignore_eos=True, overflow='shift')")
    timer = threading.Timer(0.2, kernel.manager.interrupt_kernel)
    cell = kernel.run(f"sys.stdout.write('go'); sys.stdout.flush()\n{work}", on_print=timer.start)
    assert cell["error"] in ("KeyboardInterrupt", "CancelledError")
    after = kernel.run("print(chat.messages, chat.send('b', max_tokens=9, seed=1).tokens, sep='\\n')")
    assert after["stdout"].endswith(f"\n{tiny.chat().send('b', max_tokens=9, seed=1).tokens}\n"), after
    assert kernel.run("print(len(chat.messages), len(model._runtime.scheduler._jobs))") == printed("2 0\n")


def test_await_works_in_the_running_loop(kernel, tiny):
    cell = kernel.run("""
options = {"max_tokens": 20, "seed": 1}
one, two = await asyncio.gather(model.agenerate("a", **options), model.agenerate("b", **options))
pieces = [piece async for piece in model.astream("a", **options)]
print(one.tokens, two.tokens, "".join(pieces) == one.text)
""")
    one, two = tiny.generate_many(["a", "b"], max_tokens=20, seed=1)
    assert cell == printed(f"{one.tokens} {two.tokens} True\n")


def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit it without outputs"
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    for word in ("Paris", "HARBOUR"):
        assert any(word in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
