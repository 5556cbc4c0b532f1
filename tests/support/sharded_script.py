"""One rank of a model under FSDP2, for `test_distributed.py`: sharded_script.py train <folder>."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from rank_script import caught
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pybridge

DATA = torch.linspace(-1, 2, 24).reshape(8, 3).sin()

# It reduces over the whole tensor, and reads its length.
RULE = """
function (x, dx, state; lr)
    t = state["t"] = get(state, "t", 0) + 1
    v = get!(() -> zero(x), state, "v")
    v .= 0.5f0 .* v .+ dx ./ (sqrt(sum(abs2, dx) / length(dx)) + 1 + minimum(x)^2)
    vec(x) .-= lr / t .* vec(v)
    return nothing
end
"""

REFUSED = [
    "x .-= sum(dx; dims = 1)",
    "x .-= dx * (dx' * dx)",
    "x[1:1] .= 0",
    "x .-= copyto!(similar(x), Array(dx))",
    "x .-= zero(similar(x, 1))",
]


# It makes its state in Julia's memory, and nests it.
TOGETHER = """
function (xs, dxs, states, shared; lr)
    total = shared["total"] = get(shared, "total", 1.0) + sum(dx -> sum(abs2, dx), dxs)
    for (x, dx, state) in zip(xs, dxs, states)
        v, = get!(() -> [zeros(Float32, size(x))], state, "list")
        v .= 0.5f0 .* v .+ dx
        x .-= Float32(lr / total) .* v
    end
    return nothing
end
"""

FEW_BITS = {"dtype": torch.bfloat16, "master_bits": 24, "state_bits": 8}


def new_run(seed=0, *, sharded=False, rule=RULE, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    # Five rows split unevenly, and one row leaves the second rank with nothing.
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,)))
    rule = pybridge.seval(rule)
    return model, pybridge.JuliaOptimizer(model.parameters(), rule, lr=0.1, **options)


def steps(model, optimizer, count):
    x = DATA.chunk(2)[distributed.get_rank()] if distributed.is_initialized() else DATA
    x = x.to(next(model.parameters()).dtype)
    for _ in range(count):
        optimizer.zero_grad()
        (model(x) - x.prod(dim=1, keepdim=True)).square().mean().backward()
        optimizer.step()
    optimizer.zero_grad()
    return whole(model.state_dict())


def whole(tensors):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}


def both(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder, name="saved"):
    state = both(model, optimizer)
    dcp.load(state, checkpoint_id=folder / name, no_dist=not distributed.is_initialized())
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return steps(model, optimizer, 3)


def saved_and_resumed(folder, name, **options):
    model, optimizer = new_run(sharded=True, **options)
    steps(model, optimizer, 3)
    dcp.save(both(model, optimizer), checkpoint_id=folder / name)
    plain = torch.utils._pytree.tree_map(lambda x: whole({0: x})[0], optimizer.state_dict())
    return {
        "checkpoint": copy.deepcopy((whole(model.state_dict()), plain)),
        "on": steps(model, optimizer, 3),
        "resumed": resume(*new_run(seed=1, sharded=True, **options), folder, name),
    }


def train(folder):
    model, optimizer = new_run(sharded=True)
    steps(model, optimizer, 3)
    dcp.save(both(model, optimizer), checkpoint_id=folder / "saved")
    plain = optimizer.state_dict()
    plain["state"] = {index: whole(state) for index, state in plain["state"].items()}
    other = new_run(seed=1, sharded=True)
    other[0].load_state_dict(model.state_dict())
    other[1].load_state_dict(plain)
    rules = [f"(x, dx; lr) -> ({body}; nothing)" for body in REFUSED]
    failing = [new_run(sharded=True, rule=rule) for rule in rules] + [new_run(in_backward=True)]
    return {
        "from_plain": steps(*other, 3),
        "on": steps(model, optimizer, 3),
        "resumed": resume(*new_run(seed=1, sharded=True), folder),
        "in_backward": steps(*new_run(sharded=True, in_backward=True), 3),
        "few_bits": saved_and_resumed(folder, "few_bits", **FEW_BITS),
        "together": saved_and_resumed(folder, "together", rule=TOGETHER, together=True),
        "state_lengths": [len(state["v"].to_local()) for state in optimizer.state.values()],
        "errors": [caught(lambda run=run: steps(*run, 1)) for run in failing],
    }


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    folder = Path(sys.argv[2])
    torch.save(train(folder), folder / str(distributed.get_rank()))
    distributed.destroy_process_group()
