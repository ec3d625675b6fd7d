"""An OpenAI-compatible HTTP server, as an ASGI application. It needs the `server` extra.

>>> app = llamacore.server.create_app(llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from llamacore.server.limits import Limits

if TYPE_CHECKING:
    from llamacore.server.app import create_app
    from llamacore.server.listener import serve
else:
    # The command line reads `Limits` for its help, with or without the extra.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{'listener' if name == 'serve' else 'app'}"), name)


__all__ = ["Limits", "create_app", "serve"]
