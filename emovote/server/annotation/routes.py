"""The annotation UI's routes. A client identifies a recording by its row index, never by a path."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, HTTPException, Query, Response
from pydantic import BaseModel, Field

from emovote.core.errors import EmovoteError
from emovote.corpus.records import Cells
from emovote.server.annotation.adaptation import AdaptationRunner
from emovote.server.annotation.session import (
    DEFAULT_ORDER,
    AnnotationSession,
    CorrectionConflictError,
    QueueFilter,
    QueueOrder,
    open_annotation_session,
)
from emovote.server.prediction_routes import encode_wav
from emovote.server.service import Service

_PREFIX = "/v1/desk"
_DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE = 50, 200


class CorrectionRequest(BaseModel):
    """`cells` has the label, or the ratings by target. `picked_by` is the queue order that selected it, or `search`."""

    cells: dict[str, str]
    picked_by: str = Field("", max_length=20)


class UndoRequest(BaseModel):
    """`cells` and `picked_by` are a response's `previous`. `expected` is the `correction` of the same response."""

    cells: dict[str, str] | None
    picked_by: str = ""
    expected: dict[str, str] | None


def create_annotation_router(
    service: Service, source: Path | None, corrections: Path | None = None, **corpus_arguments: Any
) -> APIRouter:
    """Create the router. Without a `source` it has only the summary route, which returns null."""
    if source is None:
        return _create_disabled_router(corrections)
    session = open_annotation_session(source, service.model, corrections, corpus_arguments)
    runner = AdaptationRunner(session, service.model)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        session.prediction_store.start()
        yield
        runner.stop()
        session.prediction_store.stop()

    router = APIRouter(prefix=_PREFIX, tags=["annotation"], lifespan=lifespan)
    _add_query_routes(router, session, runner, service)
    _add_correction_routes(router, session, runner)
    _add_adaptation_routes(router, runner)
    return router


def _create_disabled_router(corrections: Path | None) -> APIRouter:
    if corrections:
        raise EmovoteError("`corrections` requires a corpus or a run to annotate: emovote serve CORPUS.")
    router = APIRouter(prefix=_PREFIX, tags=["annotation"])

    @router.get("")
    def get_summary() -> None:
        """Return null, because the server was started without a corpus or a run."""

    return router


def _add_query_routes(
    router: APIRouter, session: AnnotationSession, runner: AdaptationRunner, service: Service
) -> None:
    @router.get("")
    def get_summary() -> dict[str, Any]:
        """Return the source and the progress of prediction, annotation and adaptation."""
        return _build_summary(session, runner)

    @router.get("/queue")
    def get_queue(
        order: QueueOrder = DEFAULT_ORDER,
        show: QueueFilter = "all",
        search: Annotated[str, Query(max_length=200)] = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = _DEFAULT_PAGE_SIZE,
    ) -> dict[str, Any]:
        """Return one page of the queue. `judged` is the number of predictions on which the order is based."""
        prediction_count, rows = session.prediction_store.prediction_count, session.get_queue(order, show, search)
        page = rows[offset : offset + limit].tolist()
        return {"total": len(rows), "judged": prediction_count, "recordings": session.describe_rows(page)}

    @router.get("/recordings")
    def get_recordings(row: Annotated[list[int], Query(max_length=_MAX_PAGE_SIZE)]) -> list[dict[str, Any]]:
        """Return the current state of the requested rows."""
        return session.describe_rows([_validate_row(session, index) for index in row])

    @router.get("/recordings/{row}/audio", response_class=Response)
    async def get_audio(row: int) -> Response:
        """Return the row's time range and channel as a 16 kHz mono WAV file."""
        wav = await service.request_pool.run(encode_wav, session.utterances[_validate_row(session, row)].clip)
        return Response(wav, media_type="audio/wav")


def _add_correction_routes(router: APIRouter, session: AnnotationSession, runner: AdaptationRunner) -> None:
    def apply_change(
        row: int, id: str, cells: Cells | None, picked_by: str = "", expected: Cells | None = None
    ) -> dict[str, Any]:
        try:
            previous = session.set_correction(_validate_row_id(session, row, id), cells, picked_by, expected)
        except CorrectionConflictError as error:
            raise HTTPException(409, str(error)) from None
        return {
            "recording": session.describe_rows([row])[0],
            "previous": previous,
            "summary": _build_summary(session, runner),
        }

    @router.put("/recordings/{row}/correction")
    def save_correction(row: int, id: str, correction: CorrectionRequest) -> dict[str, Any]:
        """Save a correction, and respond once it is on disk. `id` is the recording's ID in the queue."""
        return apply_change(row, id, correction.cells, correction.picked_by)

    @router.delete("/recordings/{row}/correction")
    def delete_correction(row: int, id: str) -> dict[str, Any]:
        """Remove a correction from the table."""
        return apply_change(row, id, None)

    @router.post("/recordings/{row}/undo")
    def undo_change(row: int, id: str, undo: UndoRequest) -> dict[str, Any]:
        """Restore the correction that a change replaced. The status is 409 if it has been changed again since."""
        return apply_change(row, id, undo.cells, undo.picked_by, undo.expected or {})


def _add_adaptation_routes(router: APIRouter, runner: AdaptationRunner) -> None:
    @router.post("/adaptation", status_code=202)
    def start_adaptation() -> dict[str, Any]:
        """Start adapting the model to the corrections. Poll the summary for the result."""
        runner.start()
        return runner.get_status()

    @router.get("/adaptation/model", response_class=Response)
    def download_adapted_model() -> Response:
        """Download the adapted model."""
        if runner.model_file is None:
            raise HTTPException(404, "No model has been adapted yet.")
        headers = {"Content-Disposition": 'attachment; filename="adapted.emovote"'}
        return Response(runner.model_file, media_type="application/octet-stream", headers=headers)


def _build_summary(session: AnnotationSession, runner: AdaptationRunner) -> dict[str, Any]:
    return session.get_summary() | {"adaptation": runner.get_status()}


def _validate_row(session: AnnotationSession, row: int) -> int:
    if not 0 <= row < len(session.utterances):
        raise HTTPException(404, f"`row` must be between 0 and {len(session.utterances) - 1}; got {row}.")
    return row


def _validate_row_id(session: AnnotationSession, row: int, identifier: str) -> int:
    """Raise 409 unless `row` has the ID `identifier`: the server may have been restarted with another corpus."""
    if session.get_utterance_id(_validate_row(session, row)) != identifier:
        raise HTTPException(409, "The server's recordings have changed since this page was loaded. Reload the page.")
    return row
