"""The WebSocket route for streaming prediction."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from pydantic import ValidationError

from emovote.core.errors import EmovoteError
from emovote.inference.formatting import RowFormatter
from emovote.inference.prediction import Prediction
from emovote.server.options import StreamQuery, format_validation_errors
from emovote.server.service import ServerBusyError, Service

_END_MESSAGE = "end"


def create_streaming_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.websocket("/stream")
    async def stream_predictions(websocket: WebSocket) -> None:
        # Browsers hide the reason for a failed handshake, so errors are sent after it.
        await websocket.accept()
        with suppress(WebSocketDisconnect):
            await websocket.close(await _serve_connection(service, websocket))

    return router


async def _serve_connection(service: Service, websocket: WebSocket) -> int:
    """Serve one connection and return its close code."""
    try:
        with service.stream_pool.acquire_slot():
            await _predict_stream(service, websocket, StreamQuery.model_validate(dict(websocket.query_params)))
        return status.WS_1000_NORMAL_CLOSURE
    except ServerBusyError as error:
        detail, code = str(error), status.WS_1013_TRY_AGAIN_LATER
    except ValidationError as error:
        detail, code = format_validation_errors(error.errors()), status.WS_1008_POLICY_VIOLATION
    except EmovoteError as error:
        detail, code = str(error), status.WS_1008_POLICY_VIOLATION
    await websocket.send_json({"type": "error", "detail": detail})
    return code


async def _predict_stream(service: Service, websocket: WebSocket, options: StreamQuery) -> None:
    """Process one chunk at a time, which applies backpressure to a client that sends too fast."""
    model, run_in_thread = service.model, service.stream_pool.run_in_thread
    session = await run_in_thread(partial(model.listen, **options.model_dump(exclude={"votes"})))
    columns = model.make_columns([], options.to_prediction_options())
    if options.channels > 1:
        columns = replace(columns, metadata_columns=["channel"])
    await websocket.send_json({"type": "ready"})
    while (chunk := await _receive_chunk(websocket, service.limits.idle_seconds)) is not None:
        await _send_rows(websocket, columns, await run_in_thread(session.feed, chunk))
    await _send_rows(websocket, columns, await run_in_thread(session.close))
    await websocket.send_json({"type": "end", "seconds": round(session.seconds, 3)})


async def _receive_chunk(websocket: WebSocket, idle_seconds: float) -> bytes | None:
    """Return the next binary message, or None at the end of the stream."""
    try:
        async with asyncio.timeout(idle_seconds):
            message = await websocket.receive()
    except TimeoutError:
        raise EmovoteError(f"No message was received for {idle_seconds:g} s.") from None
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if message.get("text") not in (None, _END_MESSAGE):
        raise EmovoteError(f"Send samples as binary messages, and the text '{_END_MESSAGE}' after the last.")
    return message.get("bytes")


async def _send_rows(websocket: WebSocket, columns: RowFormatter, predictions: Sequence[Prediction]) -> None:
    for prediction in predictions:
        await websocket.send_json({"type": "answer", "row": columns.format_row(prediction)})
