"""Recipes: their schema, loading from TOML, and the registry of the components that they can name."""
