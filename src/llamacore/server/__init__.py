"""An OpenAI-compatible HTTP server, as an ASGI application. It needs the `server` extra.

>>> app = llamacore.server.create_app(llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from llamacore.server.limits import Limits

if TYPE_CHECKING:
    from llamacore.server.app import create_app
    from llamacore.server.listener import serve
    from llamacore.server.on_demand import OnDemand
else:
    # The command line reads `Limits` for its help, with or without the extra.
    def __getattr__(name: str) -> object:
        modules = {"create_app": "app", "serve": "listener", "OnDemand": "on_demand"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{modules[name]}"), name)


__all__ = ["Limits", "OnDemand", "create_app", "serve"]
