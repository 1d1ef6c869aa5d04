"""Where the server and the page listen, whom they answer, and how they stop."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from mindtrain.errors import ConfigError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def host_name(header: str) -> str | None:
    """Returns the name in a Host header, in lower case and without its port."""
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None


def is_cross_origin(headers: Mapping[str, str]) -> bool:
    """Whether a browser has sent this on behalf of another site's page."""
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """Takes the port before a model is loaded. Nothing can connect until the server starts."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        # On Windows, that option would let two servers share a port.
        listener.setsockopt(
            socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1
        )
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Tokens are tiny packets.
        try:
            listener.bind((host, port))
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host."
            ) from None
        yield listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_until_signalled(
    app: Any,
    listener: socket.socket,
    drain_seconds: int,
    give_up: Callable[[], None] = lambda: None,
) -> None:
    """On SIGTERM or Ctrl-C it stops listening, and waits that long for the requests under way.

    Then `give_up` is called, and has a few seconds to end them with an error.
    """
    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(drain_seconds, give_up)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        log_level="error",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=drain_seconds + 5,
    )
    server = Server(config)
    with ExitStack() as handlers:
        # uvicorn raises the signal again after draining, which would end this process as a failure.
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        server.run([listener])
