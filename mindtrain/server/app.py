"""The routes."""

import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mindtrain.server.exchange import Exchange, Service, error_response
from mindtrain.server.models import ServedModel
from mindtrain.server.network import host_name, is_cross_origin, is_loopback
from mindtrain.server.protocol import ApiError, ChatParameters, CompletionParameters

_UNHEALTHY_SECONDS = 30


def make_app(service: Service, api_key: str | None) -> FastAPI:
    created = int(time.time())

    async def check_caller(request: Request) -> None:
        headers = request.headers
        if api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.encode("latin-1"), api_key.encode())
            if not (scheme.lower() == "bearer" and is_right):
                message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
                raise ApiError(401, message, code="invalid_api_key")
        # With no key, any web page that the user opens could otherwise reach this port.
        elif is_cross_origin(headers) or not is_loopback(host_name(headers.get("host", ""))):
            raise ApiError(403, "For another origin or host name, start the server with --api-key.")

    # FastAPI's own pages would fetch their scripts from the internet.
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(check_caller)])

    def described(model: ServedModel) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "mindtrain",
            "max_model_len": model.context,
            "has_chat_template": bool(model.tokenizer.chat_template),
        }

    @guarded.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, ChatParameters)

    @guarded.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, CompletionParameters)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, service.listed))}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return described(service.model(name))

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        # A load balancer sends nothing to a server that is not healthy, so this must wear off.
        if time.monotonic() - service.worker.failed_at < _UNHEALTHY_SECONDS:
            raise ApiError(503, "The engine's last pass failed. See the server's log.")
        return {"status": "ok"}

    async def report(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            place = f"{request.method} {request.url.path[:200]}"
            error = ApiError(error.status_code, f"{error.detail}: {place}. The API is under /v1.")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "The server failed. See its log.")
        return error_response(error)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    app.include_router(guarded)
    return app
