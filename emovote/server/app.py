"""The FastAPI application: its routers, static files and exception handlers."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from python_multipart.exceptions import FormParserError
from starlette.requests import ClientDisconnect

from emovote import __version__
from emovote.core.errors import EmovoteError
from emovote.inference.options import PredictionOptions
from emovote.server.annotation.routes import create_annotation_router
from emovote.server.middleware import AccessPolicy, SecurityMiddleware
from emovote.server.options import format_validation_errors
from emovote.server.prediction_routes import OPENAPI_METADATA, create_prediction_router
from emovote.server.service import ServerBusyError, Service
from emovote.server.streaming_routes import create_streaming_router

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


class _TypedStaticFiles(StaticFiles):
    """`mimetypes` reads the Windows registry, which may map .js to text/plain. Browsers reject such a module."""

    def file_response(self, full_path: str | os.PathLike[str], *arguments: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *arguments, **options)
        response.headers["Content-Type"] = _MEDIA_TYPES.get(Path(full_path).suffix, "application/octet-stream")
        return response


def create_app(
    service: Service, access: AccessPolicy, source: Path | None = None, **annotation_options: Any
) -> FastAPI:
    """Create the application. `source` is the corpus or run to annotate, if any."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    # FastAPI's documentation pages would load scripts from other origins.
    app = FastAPI(version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan, **OPENAPI_METADATA)
    app.add_middleware(SecurityMiddleware, access=access, limits=service.limits)
    app.include_router(_create_metadata_router(service))
    app.include_router(create_prediction_router(service))
    app.include_router(create_streaming_router(service))
    app.include_router(create_annotation_router(service, source, **annotation_options))
    app.mount("/static", _TypedStaticFiles(directory=_STATIC_DIRECTORY))
    _add_exception_handlers(app)
    return app


def _create_metadata_router(service: Service) -> APIRouter:
    router, model = APIRouter(), service.model
    formatter, *extra_formatters = model.make_columns([], PredictionOptions()).formatters

    @router.get("/", include_in_schema=False)
    async def get_index_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html", media_type=_MEDIA_TYPES[".html"])

    @router.get("/healthz")
    async def check_health() -> dict[str, str]:
        """Return 200 once the model is loaded. No token is required."""
        return {"status": "ok"}

    @router.get("/v1/model")
    async def describe_model() -> dict[str, Any]:
        """Return the model's outputs and training metadata, and the server's limits."""
        return {
            "name": model.name,
            "version": __version__,
            "task": formatter.kind,
            "names": formatter.names,
            "voters": model.voters,
            "extra_targets": [name for head in extra_formatters for name in head.names],
            "prior": model.stored.prior,
            "baseline": formatter.describe_baseline() or None,
            "card": model.card,
            "limits": asdict(service.limits),
        }

    return router


def _add_exception_handlers(app: FastAPI) -> None:
    @app.exception_handler(EmovoteError)
    async def handle_input_error(request: Request, error: EmovoteError) -> Response:
        return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": format_validation_errors(error.errors())}, 422)

    @app.exception_handler(FormParserError)  # newer Starlette versions handle this themselves
    async def handle_form_error(request: Request, error: FormParserError) -> Response:
        return JSONResponse({"detail": f"The multipart form is malformed: {error}."}, 400)

    @app.exception_handler(ServerBusyError)
    async def handle_busy_error(request: Request, error: ServerBusyError) -> Response:
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # never delivered
