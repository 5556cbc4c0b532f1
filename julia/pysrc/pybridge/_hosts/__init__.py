"""Finding, installing and starting Julia."""
