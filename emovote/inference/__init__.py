"""Prediction with a trained model, on files and on streams."""
