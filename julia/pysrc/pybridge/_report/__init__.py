"""Saying who holds the memory, and letting go of it."""
