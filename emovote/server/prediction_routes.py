"""The routes for uploaded audio, and the OpenAPI metadata that FastAPI cannot infer."""

import io
import wave
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from emovote.audio.clip import SAMPLING_RATE, Clip
from emovote.audio.decoding import stream_audio
from emovote.core.errors import EmovoteError
from emovote.corpus.records import Utterance
from emovote.inference.model import Model, resolve_inputs
from emovote.server.options import AudioQuery, PredictQuery
from emovote.server.service import Service
from emovote.server.uploads import Upload, process_uploads

_MAX_WAV_SECONDS = 3600
_INT16_MAX = 32767


class PredictionRowSchema(BaseModel):
    """A row of `emovote predict`. The other columns, such as `label` and `p_anger`, depend on the model."""

    model_config = ConfigDict(extra="allow")

    file: str
    start: float | None = Field(description="Offset in the recording, in seconds.")
    end: float | None
    error: str | None = Field(description="Why the recording or segment was rejected.")
    lost_seconds: float = Field(description="Duration of the audio that could not be decoded.")


class ErrorSchema(BaseModel):
    detail: str = Field(description="The error message.")
    rows: list[PredictionRowSchema] | None = Field(None, description="The rejected rows, if audio was decoded.")


def _describe_errors(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorSchema, "description": text} for status, text in descriptions.items()}


_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE_SCHEMA}}}
_UPLOAD_ERRORS = _describe_errors({413: "The body exceeds the size limit.", 503: "The queue is full. See Retry-After."})

OPENAPI_METADATA: dict[str, Any] = {
    "title": "emovote",
    "description": (
        "Speech emotion recognition. A server with a token requires 'Authorization: Bearer TOKEN'.\n\n"
        "OpenAPI cannot describe the WebSocket at `/v1/stream?sampling_rate=16000`. Send it binary messages of 16-bit "
        "samples and then the text `end`. It sends JSON messages of the `type` ready, answer, end or error."
    ),
    "responses": _describe_errors(
        {
            401: "The token is missing or wrong.",
            403: "The Host or Origin header is not allowed.",
            422: "An option is invalid, or the audio was rejected.",
        }
    ),
}
_UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _FILE_SCHEMA},
            "multipart/form-data": {"schema": _FORM_SCHEMA},
        },
    }
}
_PREDICTION_RESPONSES = {
    200: {"model": list[PredictionRowSchema], "description": "One row per recording or segment."}
} | _UPLOAD_ERRORS
_WAV_RESPONSES = {
    200: {"content": {"audio/wav": {"schema": _FILE_SCHEMA}}, "description": "16 kHz, mono, 16 bits."}
} | _UPLOAD_ERRORS


def create_prediction_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/predict", openapi_extra=_UPLOAD_BODY, responses=_PREDICTION_RESPONSES)
    async def predict(request: Request, options: Annotated[PredictQuery, Query()]) -> JSONResponse:
        """Predict on the audio file in the body, or on the files of a multipart form."""
        return await process_uploads(service, request, options.name, partial(_predict_uploads, service.model, options))

    @router.post("/audio", response_class=Response, openapi_extra=_UPLOAD_BODY, responses=_WAV_RESPONSES)
    async def convert_audio(request: Request, options: Annotated[AudioQuery, Query()]) -> Response:
        """Convert one uploaded file to a 16 kHz mono WAV: the model's input, in a format that every browser plays."""
        wav = await process_uploads(service, request, options.name, partial(_convert_upload, options))
        return Response(wav, media_type="audio/wav")

    return router


def _convert_upload(options: AudioQuery, uploads: list[Upload]) -> bytes:
    if len(uploads) != 1:
        raise EmovoteError(f"Send one file, not {len(uploads)}.")
    return encode_wav(Clip(uploads[0], channel=options.channel, track=options.track))


def _predict_uploads(model: Model, query: PredictQuery, uploads: list[Upload]) -> JSONResponse:
    if not uploads:
        raise EmovoteError("The form contains no file.")
    options = query.to_prediction_options()
    utterances = resolve_inputs([Utterance(upload.name, upload.name, audio=upload) for upload in uploads], options)
    predictions = [
        prediction for recording in model.predict_recordings(utterances, options) for prediction in recording
    ]
    columns = model.make_columns(utterances, options)
    rows = [columns.format_row(prediction) for prediction in predictions]
    if all(prediction.error for prediction in predictions):
        return JSONResponse({"detail": f"{predictions[0].file}: {predictions[0].error}.", "rows": rows}, 422)
    return JSONResponse(rows)


def encode_wav(clip: Clip) -> bytes:
    """Encode up to `_MAX_WAV_SECONDS` of `clip` as 16-bit WAV. Raise `AudioError` if it cannot be decoded."""
    buffer, remaining_samples = io.BytesIO(), _MAX_WAV_SECONDS * SAMPLING_RATE
    with wave.open(buffer, "wb") as wav:
        wav.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        for block in stream_audio(clip):
            wav.writeframesraw(np.rint(block[:remaining_samples].clip(-1, 1) * _INT16_MAX).astype(np.int16).tobytes())
            remaining_samples -= len(block)
            if remaining_samples <= 0:
                break
    return buffer.getvalue()
