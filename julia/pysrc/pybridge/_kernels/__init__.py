"""Julia's arithmetic on a `TorchArray`, as torch's kernels. Julia's side is `julia/src/arrays`."""
