"""Process settings, devices, progress and library versions."""
