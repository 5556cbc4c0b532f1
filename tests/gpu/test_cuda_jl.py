"""torch and CUDA.jl on one device."""

import pytest
from children import project_with, run_julia_tests


@pytest.mark.gpu
def test_cuda_extension():
    run_julia_tests("cuda.jl", env=project_with("CUDA"))
