"""The regression task: voters, calibration and metrics."""
