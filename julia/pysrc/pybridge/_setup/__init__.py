"""What the `pybridge` command does."""
