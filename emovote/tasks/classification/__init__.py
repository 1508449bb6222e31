"""The classification task: voters and metrics."""
