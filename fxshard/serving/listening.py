"""The first rank's HTTP server. It answers from the start, and lets requests through while there is room for them."""

from __future__ import annotations

import socket
import threading
from typing import Any

import uvicorn
from fastapi.responses import JSONResponse

from fxshard.errors import UsageError

_GRACE_SECONDS = 10  # For the requests in progress at a stop. torchrun kills its ranks after 30.
_BODY_BYTES, _BYTES_PER_TOKEN = 1 << 20, 32


class Listener:
    def __init__(self, host: str, port: int, max_requests: int) -> None:
        self.stage, self._app, self._max_bytes = "starting", None, 0
        self._requests, self._max_requests = 0, max_requests
        try:
            bound = socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0], backlog=2048)
        except (OSError, OverflowError) as error:
            raise UsageError(f"serve: cannot listen on {host}:{port}: {error}. Change --host or --port.") from error
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # A token must not wait for the next one.
        settings: dict[str, Any] = {"lifespan": "off", "log_level": "warning", "ws": "none", "interface": "asgi3"}
        self._server = uvicorn.Server(uvicorn.Config(self, timeout_graceful_shutdown=_GRACE_SECONDS, **settings))
        self._thread = threading.Thread(target=self._server.run, args=([bound],), name="fxshard-http", daemon=True)
        self._thread.start()

    def open(self, app: Any, max_length: int) -> None:
        self._max_bytes, self._app = _BODY_BYTES + _BYTES_PER_TOKEN * max_length, app

    def close(self) -> None:
        """Takes no more connections, and waits a while for the requests in progress."""
        self._server.should_exit = True
        self._thread.join(2 * _GRACE_SECONDS)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (refusal := self._refusal(scope)) is not None:
            status, detail = refusal
            headers = {"Retry-After": "1"} if status == 503 else None
            return await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
        assert self._app is not None
        self._requests += (counts := scope["method"] == "POST")
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= counts

    def _refusal(self, scope: Any) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        if self._app is None:
            return 503, f"The server is not ready: it is {self.stage}."
        if b"transfer-encoding" in headers:
            return 411, "The request does not say how long it is. Send a Content-Length."
        if (length := int(headers.get(b"content-length", 0))) > self._max_bytes:
            return 413, f"The request has {length} bytes, but may have {self._max_bytes}. Shorten it."
        if scope["method"] == "POST" and self._requests >= self._max_requests:
            return 503, f"The queue is full, with {self._requests} requests running or waiting. Try again later."
        return None
