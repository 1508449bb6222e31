"""The registry of encoder families, and the lookup of a checkpoint by name. Only JSON and safetensors are read."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.features.encoders import hub, hubert, wav2vec2, wavlm, whisper
from emovote.features.encoders.base import Checkpoint, EncoderFamily
from emovote.features.encoders.store import get_checksum

# The keys are values of `model_type` in config.json.
FAMILIES: dict[str, type[EncoderFamily]] = {
    "hubert": hubert.Hubert,
    "wav2vec2": wav2vec2.Wav2Vec2,
    "wavlm": wavlm.WavLM,
    "whisper": whisper.Whisper,
}

_CONVERSION_CODE = (
    "import sys, transformers as t; "
    "[c.from_pretrained(sys.argv[1]).save_pretrained('converted') for c in (t.AutoModel, t.AutoFeatureExtractor)]"
)


def create_family(checkpoint: Checkpoint) -> EncoderFamily:
    return FAMILIES[checkpoint.config["model_type"]](checkpoint)


def find_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Resolve a directory or a hub name, in that order. A cached checkpoint needs no network access."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        return _read_checkpoint(name, directory, commit=None)
    pin = hub.load_pins().get(name)
    if pin and revision in (None, pin.revision):
        return Checkpoint(name, pin.checksum, pin.revision, pin.config, partial(hub.fetch_pinned_weights, name, pin))
    snapshot = hub.find_cached_snapshot(name, revision)
    if not snapshot or not _list_weight_files(snapshot):
        snapshot = hub.download_snapshot(name, revision)
    for file in _list_weight_files(snapshot):
        hub.verify_cached_file(file)
    return _read_checkpoint(name, snapshot, commit=snapshot.name)


def _read_checkpoint(name: str, directory: Path, commit: str | None) -> Checkpoint:
    files, config_file = _list_weight_files(directory), directory / "config.json"
    if not files or not config_file.is_file():
        raise _build_missing_weights_error(name, directory, is_on_hub=commit is not None)
    config = _read_config(config_file)
    find_file = partial(hub.fetch_optional_file, name, commit) if commit else directory.joinpath
    checksum = "+".join(map(get_checksum, files))
    return Checkpoint(name, checksum, commit, config, lambda layer_count: files, partial(_read_preprocessor, find_file))


def _list_weight_files(directory: Path) -> tuple[Path, ...]:
    """Return the single weights file or all of its shards. The result is empty if any shard is missing."""
    if (directory / hub.WEIGHTS_FILE).is_file():
        return (directory / hub.WEIGHTS_FILE,)
    shards = sorted(file for file in directory.glob(hub.SHARD_PATTERN) if file.is_file())
    is_complete = all(re.search(rf"-of-0*{len(shards)}$", file.stem) for file in shards)
    return tuple(shards) if is_complete else ()


def _build_missing_weights_error(name: str, directory: Path, *, is_on_hub: bool) -> EmovoteError:
    message = f"{name}: an encoder needs config.json and model.safetensors, or all of its shards."
    if is_on_hub:
        message += (
            f" If a pull request at https://huggingface.co/{name}/discussions adds model.safetensors, "
            'set revision = "refs/pr/NUMBER".'
        )
    if is_on_hub or any(directory.glob("pytorch_model*.bin")):
        message += (
            " Pickled weights are never opened, since they can run code. If you trust this pytorch_model.bin, convert "
            'it with the torch extra, and set model = "converted":\n'
            f'python -c "{_CONVERSION_CODE}" "{name if is_on_hub else directory}"'
        )
    return EmovoteError(message)


def _read_json_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EmovoteError(f"{file}: this is not a model's configuration ({error}).") from None


def _read_config(file: Path) -> dict[str, Any]:
    config = _read_json_object(file)
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise EmovoteError(f"{file}: {make_unknown_name_error('encoder family', model_type, FAMILIES)}")
    for key in (FAMILIES[model_type].layer_count_key, *FAMILIES[model_type].required_keys):
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise EmovoteError(f"{file}: '{key}' must be a whole number above 0, not {config.get(key)!r}.")
    return config


def _read_preprocessor(find_file: Callable[[str], Path | None]) -> dict[str, Any]:
    """Return the feature extractor's settings. A processor of transformers 5 nests them in its own file."""
    if (file := find_file("preprocessor_config.json")) and file.is_file():
        return _read_json_object(file)
    if (file := find_file("processor_config.json")) and file.is_file():
        settings = _read_json_object(file).get("feature_extractor")
        return settings if isinstance(settings, dict) else {}
    return {}
