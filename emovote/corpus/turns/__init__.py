"""Speaker turns from diarization and transcript files."""
