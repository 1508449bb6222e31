"""Fusion of regression outputs."""
