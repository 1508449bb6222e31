"""Atomic writes, the output guard, serialization of learned state, and downloads."""
