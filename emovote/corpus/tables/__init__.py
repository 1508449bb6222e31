"""Readers of CSV, spreadsheet, Parquet and DataFrame tables."""
