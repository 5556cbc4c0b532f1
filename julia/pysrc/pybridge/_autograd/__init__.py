"""Gradients across the border: Julia inside torch's autograd, and torch inside Julia's AD."""
