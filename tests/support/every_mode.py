"""Runs random rules in every mode of JuliaOptimizer, against plain Julia on `Array`s.

For example: python tests/support/every_mode.py 0:200 --device sim
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import math
from unittest import mock

import torch
from random_rules import HELPERS, random_rule

from pybridge import JuliaError, JuliaOptimizer, seval
from pybridge._kernels import launches, programs

STEPS = 3
SIDES = 6, 6, 67  # Small tensors are packed together, and a larger one is updated where it lies.

# As Julia's -O0, which Python cannot pass. Each rule is compiled three times, and hardly runs.
UNOPTIMISED = """
let field = Base.fieldindex(Base.JLOptions, :opt_level)
    unsafe_store!(Ptr{Int8}(cglobal(:jl_options)) + fieldoffset(Base.JLOptions, field), 0)
    nothing
end
"""

IN_PLAIN_JULIA = """
function (rule)
    state = Dict{String, Any}()
    return function (weights, gradient)
        x = Array(weights)
        rule(x, Array(gradient), state)
        return x, deepcopy(state)
    end
end
"""


@contextlib.contextmanager
def compiling(wanted):
    """Compile all that can be, or nothing. Gives the set of programs that then ran compiled."""
    ran, run_fused = set(), programs.Program.run_fused

    def noting(program, operands, scalars):
        is_fused = wanted and run_fused(program, operands, scalars)
        if is_fused:
            ran.add(program)
        return is_fused

    with (
        mock.patch.multiple(launches, COMPILE_FROM=0, FUSE_FROM=0),
        mock.patch.object(programs.Program, "run_fused", noting),
    ):
        yield ran


def values(side, dtype, generator):
    """Mostly ordinary, and a fifth hard."""
    info = torch.finfo(dtype)
    hard = [0, 1, 0.5, 2.5, info.eps, info.tiny, info.max, info.max**0.5, math.inf, math.nan]
    hard = torch.tensor(hard, dtype=torch.float64)
    ordinary = torch.randn(side, side, dtype=torch.float64, generator=generator)
    chosen = hard[torch.randint(len(hard), (side, side), generator=generator)] * ordinary.sign()
    is_hard = torch.rand(side, side, generator=generator) < 0.2
    return torch.where(is_hard, chosen, ordinary).to(dtype)


def in_plain_julia(rule, seen, weights, gradients):
    step = _plain()(rule)
    for gradient in gradients:
        x, state = step(weights.to(seen), gradient.to(seen))
        weights = x.to(weights.dtype)
    return {"x": weights, **state}


@functools.cache
def _plain():
    seval(HELPERS)
    return seval(IN_PLAIN_JULIA)


def trained(rule, start, gradients, device, **mode):
    parameters = [x.to(device, copy=True).requires_grad_() for x in start]
    optimizer = JuliaOptimizer(parameters, rule, **mode)
    for step in range(STEPS):
        optimizer.zero_grad()
        torch.autograd.backward(parameters, [g[step].to(device, copy=True) for g in gradients])
        optimizer.step()
    return [{"x": p.detach(), **optimizer.state[p]} for p in parameters]


def assert_same(found, expected, story):
    assert found.keys() == expected.keys(), story
    for key, value in expected.items():
        is_near = key == "near"
        info = torch.finfo(value.dtype) if is_near else None
        torch.testing.assert_close(
            found[key],
            value,
            rtol=4 * info.eps if is_near else 0,
            atol=info.tiny if is_near else 0,
            equal_nan=True,
            check_device=False,
            msg=lambda text, key=key: f"{key} differs {story}\n{text}",
        )


def check(seed, device, *, has_bfloat16=False):
    """Raises AssertionError at a difference. Returns the programs that ran compiled."""
    _plain()
    code, stored, seen = random_rule(seed, has_bfloat16=has_bfloat16)
    rule, generator = seval(code), torch.Generator().manual_seed(seed)
    stored, seen = (getattr(torch, name.lower()) for name in (stored, seen))
    start = [values(side, stored, generator) for side in SIDES]
    gradients = [[values(side, stored, generator) for _ in range(STEPS)] for side in SIDES]
    expected = [in_plain_julia(rule, seen, *pair) for pair in zip(start, gradients, strict=True)]
    # Inductor writes no code for the simulated device.
    ways = ["host", "unfused", "compiled"][: 2 if device == "sim" else 3]
    compiled = set()
    for way, in_backward in itertools.product(ways, (False, True)):
        mode = {"on_device": way != "host", "in_backward": in_backward}
        with compiling(way == "compiled") as ran:
            found = trained(rule, start, gradients, device, **mode)
        story = f"with seed {seed}, {stored} on {device}, {way}, {in_backward=}:\n{code}"
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, story)
        compiled |= ran
    return compiled


def check_few_bits(seed, device):
    """Rounding to few bits has no twin in plain Julia, so the host's result is the reference."""
    _plain()
    code, stored, seen = random_rule(seed)
    # A rule is written for the types of its arrays, and compact state comes back as Float32.
    if seen != "Float32" or 'copy(x), state, "a"' not in code or 'copy(dx), state, "b"' not in code:
        return
    rule, generator = seval(code), torch.Generator().manual_seed(seed)
    start = [values(side, getattr(torch, stored.lower()), generator) for side in SIDES]
    gradients = [[values(len(x), x.dtype, generator) for _ in range(STEPS)] for x in start]
    bits = {"master_bits": (24, 32)[seed % 2], "state_bits": (8, 8, 16)[seed % 3]}
    with compiling(False):
        expected = trained(rule, start, gradients, "cpu", **bits)
        for on_device in (False, True):
            found = trained(rule, start, gradients, device, on_device=on_device, **bits)
            for pair in zip(found, expected, strict=True):
                story = f"with seed {seed}, {stored} on {device}, {bits}, {on_device=}:\n{code}"
                assert_same(*map(comparable, pair), story)


def comparable(state):
    """Less what is only near, and the low bits of a NaN or an infinity, which mean nothing."""
    kept = {key: value for key, value in state.items() if "near" not in key}
    return kept | {
        key: kept[key].cpu() * state["x"].cpu().isfinite() for key in kept.keys() & {"pybridge:low"}
    }


def seeds_in(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds_in, help="such as 7, or 0:200")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="rules use BFloat16s.jl too")
    options = parser.parse_args()
    if options.device == "sim":
        importlib.import_module("simulated_device")
    if options.bfloat16:
        seval("using BFloat16s")
    seval(UNOPTIMISED)
    seeds, compiled, failures = list(itertools.chain(*options.seeds)), set(), 0
    for seed in seeds:
        try:
            compiled |= check(seed, options.device, has_bfloat16=options.bfloat16)
            check_few_bits(seed, options.device)
        except (AssertionError, JuliaError) as error:
            failures += 1
            print(f"Seed {seed}: {error}", flush=True)
    print(f"{len(seeds)} rules, {len(compiled)} compiled programs, {failures} differ")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
