"""Recognition and parsing of a table's columns."""
