"""The speaker baseline: its parameters, its estimation, and its use in predictions."""
