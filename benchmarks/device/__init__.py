"""Julia's optimisers on a device, beside torch's own."""
