"""One 3D UNet, trained in PyTorch, in Lux, and across the two."""
