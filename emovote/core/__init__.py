"""The bottom layer: contracts, errors, stored state and device choice."""
