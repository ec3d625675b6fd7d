"""The chat page. Its style and scripts are inlined, so it is one response and needs no other route."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse


async def page() -> HTMLResponse:
    html, policy = _assembled()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }
    return HTMLResponse(html, headers=headers)


@cache
def _assembled() -> tuple[str, str]:
    """The page, and a policy that allows its own scripts and style and nothing else."""
    allowed: dict[str, list[str]] = {"script": [], "style": []}

    def inlined(match: re.Match[str]) -> str:
        tag, text = ("script", _read(match[1])) if match[1] else ("style", _read(match[2]))
        allowed[tag].append(f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
        return f"<{tag}>{text}</{tag}>"

    links = r'<script src="(.+?)"></script>|<link rel="stylesheet" href="(.+?)">'
    html = re.sub(links, inlined, _read("page.html"))
    return html, (
        f"default-src 'none'; script-src {' '.join(allowed['script'])}; "
        f"style-src {' '.join(allowed['style'])}; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
