"""Tensors, their pages and their containers, with nothing of Julia."""
