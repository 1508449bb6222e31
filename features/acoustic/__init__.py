"""Hand-crafted acoustic features: prosody, MFCC and spectral contours."""
