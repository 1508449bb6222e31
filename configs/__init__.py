"""The named recipes, as TOML files."""
