"""The commands `pybridge setup` and `pybridge doctor`."""
