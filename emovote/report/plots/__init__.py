"""The plotting stack: vector shapes, the charts built from them, and the SVG, PDF and PNG backends."""
