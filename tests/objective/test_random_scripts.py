"""Random scripts of steps, and of what torch's users do between them, against plain torch."""

import copy
import functools
import io
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pybridge
from pybridge import Objective, seval

MODES = {
    "aliased": {"staged": False},
    "master": {"staged": False, "dtype": torch.float64},
    "staged": {"staged": True},
    "staged master": {"staged": True, "dtype": torch.float64},
    "on_device": {"on_device": True},
    "on_device master": {"on_device": True, "dtype": torch.float64},
}
RATE = 1 / 16

# The vectors are kept from the start, so that no access to `obj` gives a use away.
IN_JULIA = """
import LinearAlgebra
function (obj, rate)
    x, g, xs, gs = obj.parameters, obj.gradient, obj.named_parameters, obj.named_gradients
    r, has_elements = eltype(x)(rate), !(x isa PyBridge.TorchArray)
    broadcast() = x .-= r .* g
    loop() = for i in eachindex(x); @inbounds x[i] -= r * g[i]; end
    steps = [
        broadcast,
        has_elements ? loop : broadcast,
        () -> LinearAlgebra.axpy!(-r, g, x),
        () -> copyto!(x, x - r * g),
        () -> foreach(name -> xs[name] .-= r .* gs[name], keys(xs)),
        () -> foreach(part -> view(x, part) .-= r .* view(g, part), values(obj.layout)),
    ]
    step(number) = (steps[mod1(number, end)](); nothing)
    return step, () -> (g .*= 0.5f0; nothing), () -> (Array(x), Array(g))
end
"""


def network(device):
    torch.manual_seed(0)
    # The last layer is large enough for a checksum of sums, and the others lie off any boundary.
    layers = nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)
    model = nn.Sequential(*layers, nn.Linear(5, 211))
    model[4].weight = model[2].weight
    return model.to(device)


def loss(model, x):
    return (model(x) - 1).square().mean()


class InTorch:
    """One side of a script. What it returns must be the same on the other."""

    def __init__(self, device):
        self.model, self.device = network(device), device
        self.x = torch.linspace(-1, 2, 12).view(4, 3).square().to(device)
        self.average = [p.detach().clone() / 2 for p in self.model.parameters()]
        self.saved = io.BytesIO()
        self.names = [name for name, _ in self.model.named_parameters()]
        self.save(0)

    def pick(self, n):
        return self.model.get_parameter(self.names[n % len(self.names)])

    def call(self, _):
        self.model.zero_grad()
        (value := loss(self.model, self.x)).backward()
        return value.item()

    def accumulate(self, _):
        self.model.zero_grad()
        (loss(self.model, self.x[:2]) / 4).backward()
        (loss(self.model, self.x[1:]) * 3 / 4).backward()

    def step(self, _):
        for p in self.model.parameters():
            if p.grad is not None:
                p.data -= RATE * p.grad

    def halve_gradient(self, _):
        for p in self.model.parameters():
            if p.grad is not None:
                p.grad /= 2

    def read(self, _):
        ps = [self.model.get_parameter(name) for name in self.names]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in ps]
        return [torch.cat([x.detach().flatten() for x in xs]) for xs in (ps, grads)]

    def evaluate(self, n):
        return (self.generate(n) - 1).square().mean().item()

    def close(self, _):
        self.model.zero_grad()

    drop = close

    # The same on both sides from here.

    def generate(self, _):
        with torch.inference_mode():
            result = self.model.eval()(self.x)
        self.model.train()
        return result

    def save(self, _):
        self.saved = io.BytesIO()
        torch.save({k: v.cpu() for k, v in self.model.state_dict().items()}, self.saved)

    def load(self, n):
        state = {
            k: v.to(self.device) for k, v in torch.load(io.BytesIO(self.saved.getvalue())).items()
        }
        if n % 2:
            self.model.load_state_dict(state)
        else:
            self.model.zero_grad()
            self.model[0].load_state_dict(
                {k: state[f"0.{k}"] for k in ("weight", "bias")}, assign=True
            )

    def deep_copy(self, _):
        return copy.deepcopy(self.model).state_dict()

    def clamp(self, n):
        self.pick(n).data.clamp_(-0.3, 0.3)

    def decay(self, n):
        with torch.no_grad():
            self.pick(n).mul_(0.9)

    def rebind(self, n):
        self.pick(n).data = self.pick(n).data.flip(0)

    def prune(self, n):
        layer = self.model[(0, 5)[n % 2]]
        mask = torch.arange(layer.weight.numel()).view_as(layer.weight) % 3 > 0
        prune.custom_from_mask(layer, "weight", mask.to(self.device))
        value = self.call(n)
        self.step(n)
        prune.remove(layer, "weight")
        return value

    def clip(self, _):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.1).item()

    def rebind_gradient(self, n):
        p = self.pick(n)
        p.grad = None if p.grad is None or n % 3 == 0 else p.grad.clamp(-0.01, 0.01)

    def backward(self, _):
        loss(self.model, self.x).backward()

    def zero_grad(self, n):
        self.model.zero_grad(set_to_none=bool(n % 2))

    def swap(self, _):
        for p, other in zip(map(self.model.get_parameter, self.names), self.average, strict=True):
            p.data, other.data = other.data, p.data
        return self.average

    def move(self, _):
        self.model.to("cpu", torch.float64).to(self.device, torch.float32)


class WithObjective(InTorch):
    def __init__(self, device, options):
        super().__init__(device)
        self.options = options
        self.open()

    def open(self):
        self.obj = obj = Objective(self.model, loss, **self.options)
        self.flat, self.gradient = obj.parameters, obj.gradient
        self.named, self.named_gradients = obj.named_parameters, obj.named_gradients
        self.julia_step, self.julia_halve, self.julia_read = julia_side()(obj, RATE)

    def call(self, n):
        return self.obj(self.x) if n % 2 else julia_call()(self.obj, self.x)

    def accumulate(self, _):
        self.obj.accumulate([(self.x[:2],), (self.x[1:],)], weights=[1, 3])

    def step(self, n):
        if n % 10 < 6:
            self.julia_step(n % 10 + 1)
        elif n % 10 == 6:
            self.flat -= RATE * self.gradient
        elif n % 10 == 7:
            self.flat.data[:7].sub_(self.gradient[:7], alpha=RATE)
            self.flat[7:] = self.flat[7:] - RATE * self.gradient[7:]
        elif n % 10 == 8 and self.flat.is_cpu:
            array = self.flat.numpy()
            array -= RATE * self.gradient.numpy()
        else:
            for name, part in self.named.items():
                part -= RATE * self.named_gradients[name]

    def halve_gradient(self, n):
        self.julia_halve() if n % 2 else self.gradient.div_(2)

    def read(self, n):
        vectors = self.julia_read() if n % 2 else (self.flat.clone(), self.gradient.clone())
        named = [
            {k: v[span.start : span.stop] for k, span in self.obj.layout.items()} for v in vectors
        ]
        return [torch.cat([parts[name] for name in self.names]).float() for parts in named]

    def evaluate(self, _):
        return self.obj.evaluate(self.x)

    def close(self, _):
        self.obj.close()
        self.open()

    def drop(self, n):
        del self.obj, self.flat, self.gradient, self.named, self.named_gradients
        del self.julia_step, self.julia_halve, self.julia_read
        if n % 8 == 0:
            pybridge.reclaim()
        self.model.zero_grad()
        self.open()


julia_side = functools.cache(lambda: seval(IN_JULIA))
julia_call = functools.cache(lambda: seval("(obj, x) -> obj(x)"))

ACTIONS = [name for name in vars(InTorch) if not name.startswith("_") and name != "pick"]
ACTIONS += ["call", "step", "step", "step", "read"] * 2


def assert_alike(ours, theirs, script):
    torch.testing.assert_close(
        ours, theirs, rtol=2e-3, atol=2e-4, check_device=False, msg=lambda text: f"{script}\n{text}"
    )


def run_script(seed, device, options):
    draw, script = random.Random(seed), []
    ours, theirs = WithObjective(device, options), InTorch(device)
    for _ in range(30):
        script.append((name := draw.choice(ACTIONS), n := draw.randrange(120)))
        assert_alike(getattr(ours, name)(n), getattr(theirs, name)(n), script)
        # This uses no vector, so the next action still finds whatever this one has left behind.
        assert_alike(ours.model.state_dict(), theirs.model.state_dict(), script)
    assert_alike(ours.read(seed), theirs.read(seed), script)
    ours.obj.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 40), marks=pytest.mark.slow)])
def test_a_script_does_what_it_does_in_plain_torch(device, mode, seeds):
    for seed in seeds:
        run_script(seed, device, MODES[mode])
