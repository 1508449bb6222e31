"""The prediction options as query parameters. An unknown parameter is rejected, so that a misspelling is an error."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from emovote.api.options import PREDICTION_OPTIONS
from emovote.core.options import create_options
from emovote.inference.options import PredictionOptions

# A client must never name a path on the server.
_QUERY_OPTIONS = {
    name: spec for name, spec in PREDICTION_OPTIONS.items() if spec.text_type is not Path and not spec.python_only
}
_QUERY_FIELDS: dict[str, Any] = {
    "baseline": (
        Literal["auto", "none"],
        Field("auto", description="Whether to estimate each speaker's baseline, if the prior is mostly neutral."),
    )
}
# A stream has no tracks, always gives a timeline, and selects at most one channel.
_UPLOAD_ONLY_OPTIONS = ("track", "timeline", "channel")


class QueryModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def to_prediction_options(self) -> PredictionOptions:
        return create_options(PredictionOptions, self.model_dump())


def _derive_model(names: Iterable[str]) -> Any:
    """Create a model with the declared prediction options `names` as its fields."""
    fields: dict[str, Any] = {}
    for name in names:
        spec = _QUERY_OPTIONS[name]
        annotation = spec.text_type | None if spec.default is None else spec.text_type
        fields[name] = _QUERY_FIELDS.get(name, (annotation, Field(spec.default, description=spec.help)))
    return create_model("DeclaredOptions", __base__=QueryModel, **fields)


_TrackFields: Any = _derive_model(["track"])
_PredictFields: Any = _derive_model(_QUERY_OPTIONS)
_StreamFields: Any = _derive_model(name for name in _QUERY_OPTIONS if name not in _UPLOAD_ONLY_OPTIONS)


class _UploadFields(QueryModel):
    name: str | None = Field(None, description="The name, in the response, of a file that is sent as the body.")


class AudioQuery(_TrackFields, _UploadFields):
    channel: int | None = Field(None, description="Use only this channel, counted from 1.")


class PredictQuery(_PredictFields, _UploadFields):
    pass


class StreamQuery(_StreamFields):
    sampling_rate: int
    encoding: str = "int16"
    channels: int = 1
    channel: int | None = None


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format the entries of pydantic's `ValidationError.errors()` as one message."""
    return " ".join(f"{error['loc'][-1]}: {error['msg']}." for error in errors)
