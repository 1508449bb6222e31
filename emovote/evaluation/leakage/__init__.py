"""Detection of leakage: confounds and speaker overlap."""
