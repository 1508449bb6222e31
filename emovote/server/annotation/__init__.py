"""The back end of the annotation UI."""
