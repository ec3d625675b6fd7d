"""The manual's code samples."""

import ast
import asyncio
import inspect
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page, language):
    """Each is preceded by blank lines, so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def run_python(page, adapt=lambda source: source):
    """Runs a page's samples in order, as a notebook would, and returns their variables."""
    variables = {"__name__": "__main__"}
    for source in samples(page, "python"):
        result = eval(compile(adapt(source), str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), variables)
        if inspect.iscoroutine(result):
            asyncio.run(result)
    return variables


if __name__ == "__main__":  # a page, and the address of the server that its samples talk to
    run_python(Path(sys.argv[1]), lambda source: source.replace("http://127.0.0.1:8080", sys.argv[2]))
