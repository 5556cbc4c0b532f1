"""Time a product with each operator beside the same product written by hand, and by curvlinops.

All take a flat vector and give one. They run in turns in one process.
"""

import argparse
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel

import pybridge
from benchmarks.children import ROOT

Product = Callable[[Tensor], Any]
KINDS = {"hessian": "Hessian", "gauss_newton": "Gauss-Newton", "jacobian": "Jacobian"}
PEERS = {"hessian": "Hessian", "gauss_newton": "GGN", "jacobian": "Jacobian"}
IN_JULIA = """
using LinearAlgebra
function (A, given)
    keep(A)
    v, y = Array(given), Vector{eltype(A)}(undef, size(A, 1))
    return calls -> (foreach(_ -> mul!(y, A, v), 1:calls); y)
end
"""


class Workload(NamedTuple):
    model: nn.Module
    criterion: nn.Module
    x: Tensor
    y: Tensor
    calls: int = 1  # in one timing


class Logits(nn.Sequential):
    def forward(self, x: Tensor) -> Any:
        return self[0](x).logits


class TokenLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1), target.flatten())


def distilgpt2() -> Workload:
    name = "distilbert/distilgpt2"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer((ROOT / "LICENSE").read_text()).input_ids[:130]).view(2, 65)
    model = Logits(transformers.AutoModelForCausalLM.from_pretrained(name))
    return Workload(model, TokenLoss(), tokens[:, :-1], tokens[:, 1:])


def resnet50() -> Workload:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))
    return Workload(Logits(model), nn.CrossEntropyLoss(), images, labels)


def mlp() -> Workload:
    """Of the size that physics-informed networks have."""
    layers = [(nn.Linear(m, n), nn.Tanh()) for m, n in itertools.pairwise([2, 64, 64, 64])]
    model = nn.Sequential(*itertools.chain(*layers), nn.Linear(64, 1))
    return Workload(model, nn.MSELoss(), torch.randn(2048, 2), torch.randn(2048, 1), calls=20)


WORKLOADS = {"distilgpt2": distilgpt2, "resnet50": resnet50, "mlp": mlp}


def by_hand(kind: str, work: Workload) -> Product:
    """On a kept graph, with no checks."""
    weights = list(work.model.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        out = work.model(work.x)
    if kind == "hessian":
        gradient = grad(work.criterion(out, work.y), weights, create_graph=True)
    else:
        seed, cut = torch.zeros_like(out, requires_grad=True), out.detach().requires_grad_()
        gradient = grad(out, weights, seed, create_graph=True)
        slope = grad(work.criterion(cut, work.y), cut, create_graph=True)

    def product(v: Tensor) -> Tensor:
        parts = v.split([w.numel() for w in weights])
        found = tuple(part.view_as(w) for part, w in zip(parts, weights, strict=True))
        found = grad(gradient, weights if kind == "hessian" else seed, found, retain_graph=True)
        if kind == "gauss_newton":
            found = grad(
                out, weights, grad(slope, cut, found, retain_graph=True), retain_graph=True
            )
        return torch.cat([part.reshape(-1) for part in found])

    return product


def by_curvlinops(kind: str, work: Workload) -> Product:
    import curvlinops

    criterion = () if kind == "jacobian" else (work.criterion,)
    arguments = work.model, *criterion, list(work.model.parameters()), [(work.x, work.y)]
    with sdpa_kernel(SDPBackend.MATH):
        operator = getattr(curvlinops, f"{PEERS[kind]}LinearOperator")(
            *arguments, check_deterministic=False
        )
    return sdpa_kernel(SDPBackend.MATH)(lambda v: operator @ v)


def seconds(kind: str, work: Workload, rounds: int, has_peer: bool) -> dict[str, list[float]]:
    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Any:
        return work.criterion(model(x), y)

    both = (lambda model, x, y: model(x), lambda out, x, y: work.criterion(out, y))
    functions = both[: {"hessian": 0, "jacobian": 1, "gauss_newton": 2}[kind]]
    with pybridge.Objective(work.model.eval(), loss, staged=False) as objective:
        operator = getattr(objective, kind)(*functions, work.x, work.y)
        v = torch.randn(operator.shape[1])
        ways = {"by hand": by_hand(kind, work), "Python": operator.__matmul__}
        ways |= {"curvlinops": by_curvlinops(kind, work)} if has_peer else {}
        in_julia = pybridge.seval(IN_JULIA)(operator, v)

        def run(way: str, calls: int) -> Any:
            if way == "Julia":
                return in_julia(calls)
            for _ in range(calls - 1):
                ways[way](v)
            return ways[way](v)

        times: dict[str, list[float]] = {way: [] for way in (*ways, "Julia")}
        expected = run("by hand", 1)
        errors = {way: float((run(way, 1) - expected).norm() / expected.norm()) for way in times}
        if not errors["Python"] + errors["Julia"] < 1e-2:  # Rounding may flip a few ReLUs.
            sys.exit(f"The products differ from the one by hand: {errors}")
        if errors.get("curvlinops", 0) > 1e-3:
            print(
                f"curvlinops's next product differs by {errors['curvlinops']:.1%}", file=sys.stderr
            )
        for _, way in itertools.product(range(rounds), times):
            started = time.perf_counter()
            run(way, work.calls)
            times[way].append((time.perf_counter() - started) / work.calls)
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not (has_peer := importlib.util.find_spec("curvlinops") is not None):
        print("Left out curvlinops: pip install curvlinops-for-pytorch", file=sys.stderr)
    ways = ["Python", "Julia", "curvlinops"][: 2 + has_peer]
    print(f"| Model | Operator | By hand, ms | {' | '.join(ways)} |\n|{'---|' * (3 + len(ways))}")
    for name in options.models:
        torch.manual_seed(0)
        work = WORKLOADS[name]()
        for kind, label in KINDS.items():
            times = seconds(kind, work, options.rounds, has_peer)
            base = times["by hand"]
            ratios = [
                statistics.median(a / b for a, b in zip(times[x], base, strict=True)) for x in ways
            ]
            cells = [
                name,
                label,
                f"{1e3 * statistics.median(base):,.1f}",
                *(f"{x:.2f}" for x in ratios),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
