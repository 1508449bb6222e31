"""The model file, its migrations and its provenance record."""
