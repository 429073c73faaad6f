"""Output directories: loading their sources, and deriving and committing every other file in them."""
