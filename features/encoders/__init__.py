"""Pretrained speech encoders as feature extractors. `registry.FAMILIES` lists the supported architectures."""
