"""Containers, decoding with error recovery, pipes and resampling."""
