"""Signal processing: downmixing, spectra, silence, crosstalk and augmentation."""
