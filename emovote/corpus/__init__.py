"""Load labelled recordings from directories, tables and dataset formats into `Corpus` objects."""
