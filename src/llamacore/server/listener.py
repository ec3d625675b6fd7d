"""Runs the app on uvicorn."""

import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias

import uvicorn

from llamacore import Model
from llamacore.server import guards
from llamacore.server.app import create_app
from llamacore.server.on_demand import OnDemand

_Served: TypeAlias = Model | Mapping[str, Model | OnDemand]


def serve(
    model: _Served | Callable[[], _Served],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    shutdown_seconds: int = 600,
    verbose: bool = False,
    on_ready: Callable[[str], object] | None = None,
    **settings: Any,
) -> None:
    """Serve `create_app(model, **settings)` until Ctrl-C or SIGTERM, and let running replies finish.

    If `model` is a function, it is called once the port is open, so that a wrong setting costs no loading.
    `on_ready` gets the server's URL. `verbose` logs each request.
    """
    if shutdown_seconds < 0:
        raise ValueError(f"shutdown_seconds must be at least 0, not {shutdown_seconds}")
    key, hosts = settings.get("api_key"), settings.pop("allowed_hosts", ())
    guards.check_settings(key, settings.get("cors_origins", ()), hosts)
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        local = guards.is_loopback(address)
        if not local and key is None:
            warnings.warn("anyone who can reach this port can use the model. Set an API key", stacklevel=2)
        hosts = [host, *hosts] if local or hosts else ["*"]
        config = uvicorn.Config(
            create_app(model() if callable(model) else model, allowed_hosts=hosts, **settings),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.INFO if verbose else logging.WARNING,
            access_log=verbose,
            server_header=False,
            timeout_graceful_shutdown=shutdown_seconds,
        )
        server = uvicorn.Server(config)
        with ExitStack() as stack:
            # When it has shut down, uvicorn raises the signal again for the handler that it found.
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
                stack.callback(signal.signal, signal.SIGTERM, before)
            if on_ready:
                on_ready(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be 0 to 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise OSError(
            f"cannot listen on {host} port {port}: {cause}. Give another --host or --port"
        ) from None
    # Connections inherit it. asyncio sets it only on sockets of its own, and tokens must not wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
