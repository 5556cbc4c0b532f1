"""The stored forms of `master_bits` and `state_bits`."""

import math

import pytest
import torch
from every_mode import compiling

from pybridge._kernels.compact import Compact, scales_shape
from pybridge._kernels.launches import decoded, encode

pytestmark = pytest.mark.no_julia

GOLDEN = (5**0.5 - 1) / 2


def as_weights(x, high, low, threshold=0.5):
    kept = Compact(torch.empty_like(x, dtype=high), torch.empty_like(x, dtype=low), threshold)
    encode(kept, x)
    return kept


def as_blocks(x, dtype=torch.int8, threshold=0.5):
    scales = x.new_empty(scales_shape(x.shape, is_sharded=False))
    kept = Compact(torch.empty_like(x, dtype=dtype), scales, threshold)
    encode(kept, x)
    return kept


def of_every_size(count, low, high):
    generator = torch.Generator().manual_seed(0)
    powers = torch.empty(count).uniform_(low, high, generator=generator).exp2()
    return powers * torch.randn(count, generator=generator).sign()


def near_powers_of_two():
    offsets = torch.tensor([-(2**15) - 1, -(2**15), -(2**12), -1, 0, 1, 2**12, 2**15, 3 * 2**15])
    return (torch.tensor(2.0).view(torch.int32) + offsets.int()).view(torch.float32)


@pytest.mark.parametrize(("high", "span"), [(torch.bfloat16, 90), (torch.float16, 13)])
def test_32_bits_hold_a_float32_exactly_and_the_model_has_the_nearest_weight(high, span):
    x = torch.cat([of_every_size(5000, -span, span), near_powers_of_two()])
    kept = as_weights(x, high, torch.int16, threshold=0.01)
    assert torch.equal(decoded(kept), x)
    assert torch.equal((kept.main.float() - x).abs(), (x.to(high).float() - x).abs())


@pytest.mark.parametrize(("high", "bits"), [(torch.bfloat16, 16), (torch.float16, 19)])
def test_24_bits_round_to_that_precision(high, bits):
    x = torch.cat([of_every_size(5000, -13, 13), near_powers_of_two()])
    torch.testing.assert_close(decoded(as_weights(x, high, torch.int8)), x, rtol=2.0**-bits, atol=0)


def test_float16_has_low_bits_below_its_normal_range():
    x = torch.linspace(-3e-7, 3e-7, 999)
    found = decoded(as_weights(x, torch.float16, torch.int8))
    torch.testing.assert_close(found, x, rtol=0, atol=2.0**-33)


@pytest.mark.parametrize("high", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("low", [-128, 127])
def test_stale_low_bits_never_change_what_torch_wrote(high, low):
    written = torch.tensor([0, -0.0, 1, -2, 0.3, math.inf, -math.inf, math.nan], dtype=high)
    seen = decoded(Compact(written, torch.full((8,), low, dtype=torch.int8)))
    again = as_weights(seen, high, torch.int8).main
    torch.testing.assert_close(again, written, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, 8e-3), (torch.int16, 4e-5)])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 1000])
@pytest.mark.parametrize("form", [torch.clone, torch.square])
def test_each_block_has_its_own_scale(dtype, error, length, form):
    sizes = 1e3 ** (torch.arange(length) // 64 % 7 - 3.0)
    x = form(torch.linspace(1, 900, length).sin() * sizes)
    assert ((decoded(as_blocks(x, dtype)) - x).abs() <= error * form(sizes)).all()


def test_a_tiny_square_is_never_stored_as_zero_and_a_zero_is():
    found = decoded(as_blocks(torch.tensor([1, 1e-30, 0, 1e-6])))
    assert found[1] > 0
    assert found[2] == 0
    assert found[3] == pytest.approx(1e-6, rel=0.25)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_that_is_not_finite_is_kept_and_spoils_no_other(sign):
    x = torch.tensor([math.inf, -math.inf, math.nan, 2, sign * 0.5, 0])
    torch.testing.assert_close(decoded(as_blocks(x)), x, rtol=0.01, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.99999])
def test_a_value_that_has_not_changed_keeps_its_code(dtype, threshold):
    x = of_every_size(6400, -4, 0)
    kept = as_blocks(torch.cat([x, x.square()]), dtype)
    assert torch.equal(as_blocks(decoded(kept), dtype, threshold).main, kept.main)


def test_changes_far_below_one_code_add_up():
    squares, weights = torch.tensor([1.0, 0.5]), torch.tensor([0.99, -1.01])
    for step in range(1000):
        threshold = step * GOLDEN % 1
        squares = decoded(as_blocks(squares * torch.tensor([1, 0.999]), threshold=threshold))
        weights = decoded(as_weights(weights + 5e-6, torch.bfloat16, torch.int8, threshold))
    assert squares[1] == pytest.approx(0.5 * 0.999**1000, rel=0.1)
    assert weights.tolist() == pytest.approx([0.995, -1.005], abs=2e-4)


@pytest.mark.slow
def test_compiled_and_unfused_kernels_store_the_same_bits():
    x = torch.cat([of_every_size(1000, -20, 15), torch.tensor([0, math.inf, math.nan])])
    x = torch.cat([x[:640].square(), x])

    def stored():
        forms = as_blocks(x), as_weights(x, torch.bfloat16, torch.int8, 0.3)
        return [(kept.main, kept.extra, decoded(kept)) for kept in forms]

    with compiling(True) as ran:
        found = stored()
    assert len(ran) == 4
    with compiling(False):
        torch.testing.assert_close(found, stored(), rtol=0, atol=0, equal_nan=True)
