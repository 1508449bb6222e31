"""Print a Whisper model's entry for features/encoders/pins.toml: python scripts/pin_encoder.py openai/whisper-base

It downloads the whole model from the hub's main branch, and verifies it against the hub's own checksum.
"""

import hashlib
import sys

import tomli_w
from huggingface_hub import hf_hub_url

from emovote.core.storage.download import RemoteFile
from emovote.features.encoders.registry import find_checkpoint
from emovote.features.encoders.shards import locate_shards
from emovote.features.encoders.whisper import Whisper


def compute_shard_checksums(url, file, layer_count):
    """The shards are located as in a download, but their bytes are read from the verified local copy."""
    with RemoteFile(url) as remote, file.open("rb") as stream:
        for shard in locate_shards(remote, range(layer_count + 1)):
            stream.seek(shard.start)
            yield hashlib.sha256(shard.header + stream.read(shard.stop - shard.start)).hexdigest()


if __name__ == "__main__":
    name = sys.argv[1]
    checkpoint = find_checkpoint(name, "main")
    layer_count = Whisper(checkpoint).layer_count
    (file,) = checkpoint.fetch_weights(layer_count)
    url = hf_hub_url(name, file.name, revision=checkpoint.revision)
    keys = ("model_type", Whisper.layer_count_key, *Whisper.required_keys, "max_source_positions")
    entry = {
        "revision": checkpoint.revision,
        "checksum": checkpoint.checksum,
        "shard_checksums": list(compute_shard_checksums(url, file, layer_count)),
        "config": {key: checkpoint.config[key] for key in keys},
    }
    print(tomli_w.dumps({name: entry}))
