"""Collecting what the bridge does not own, under pressure and cheapest stage first."""
