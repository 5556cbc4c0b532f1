"""JuliaOptimizer, against torch's own optimisers."""

import copy
import io
import pickle

import pytest
import torch
from children import ROOT, need_julia_package
from test_objective import Everything, X, loss, small
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import pybridge
from pybridge import JuliaError, JuliaOptimizer, seval

MOMENTUM = """
function (x, dx, state; lr, momentum = 0)
    velocity = get!(() -> zero(x), state, "velocity")
    state["steps"] = get(state, "steps", 0) + 1
    velocity .= momentum .* velocity .+ dx
    x .-= lr .* velocity
end
"""


def with_momentum(params):
    return JuliaOptimizer(params, seval(MOMENTUM), lr=0.05, momentum=0.9)


def optimisers(rule):
    def make(params, **options):
        need_julia_package("Optimisers")
        return JuliaOptimizer(params, seval(f"import Optimisers; Optimisers.{rule}"), **options)

    return make


def case(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.ecosystem)


def smooth():
    """Adam would turn the rounding noise in the gradient of a bias before a norm into steps."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def train(model, optimizer, steps, scheduler=None, x=X):
    def closure():
        optimizer.zero_grad()
        value = loss(model, x)
        value.backward()
        return value

    for _ in range(steps):
        value = optimizer.step(closure)
        if scheduler:
            scheduler.step()
    return value


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.002}, {"params": model[2].parameters()}]


@pytest.mark.parametrize(
    "schedule", [lambda o: StepLR(o, 5, 0.5), lambda o: OneCycleLR(o, [0.01, 0.02], 31)]
)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (with_momentum, lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9)),
        case(
            optimisers("AdamW(0.01, (0.9, 0.99), 0.1)"),
            lambda p: torch.optim.AdamW(p, 0.01, (0.9, 0.99), weight_decay=0.1),
            id="AdamW",
        ),
    ],
)
def test_groups_closures_and_schedulers_match_torchs(ours, theirs, schedule):
    if ours is not with_momentum and isinstance(schedule(theirs(groups(smooth()))), OneCycleLR):
        # With changing betas, Optimisers corrects the bias by their product and torch by a power.
        def schedule(optimizer):
            return OneCycleLR(optimizer, [0.01, 0.02], 31, cycle_momentum=False)

    results = []
    for make in (ours, theirs):
        model = smooth()
        optimizer = make(groups(model))
        results.append((train(model, optimizer, 30, schedule(optimizer)), model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert pybridge.stats()["borrowed"] == 0


@pytest.mark.parametrize("make", [with_momentum, case(optimisers("Momentum(0.05)"), id="Momentum")])
def test_every_kind_of_parameter(make):
    torch.manual_seed(0)
    model = nn.ModuleDict({"all": Everything(), "conv": nn.Conv2d(3, 2, 2)})
    model.conv.to(memory_format=torch.channels_last)
    model.scale = nn.Parameter(torch.tensor(2.0))
    reference = copy.deepcopy(model)
    tokens, image = torch.randint(7, (5, 3)), torch.randn(1, 3, 4, 4)
    sgd = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.9)
    for each, optimizer in ((model, make(model.parameters())), (reference, sgd)):
        for _ in range(3):
            optimizer.zero_grad()
            (each.scale * loss(each.all, tokens) + loss(each.conv, image)).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        with_momentum,
        *(
            case(optimisers(rule), id=rule)
            for rule in ("Adam(0.01)", "RAdam()", "RMSProp()", "Rprop()", "Descent(0.01)")
        ),
        case(optimisers("OptimiserChain(Optimisers.AccumGrad(3), Optimisers.Adam())"), id="chain"),
    ],
)
def test_a_resumed_run_continues_exactly(make):
    def start():
        model = small()
        optimizer = make(groups(model))
        return model, optimizer, StepLR(optimizer, 3, 0.5)

    first, second, file = start(), start(), io.BytesIO()
    train(*first[:2], 5, first[2])
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, saved in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    before = copy.deepcopy(first[0].state_dict())
    for model, optimizer, scheduler in (first, second):
        train(model, optimizer, 7, scheduler)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)
    assert not torch.equal(before["2.weight"], first[0][2].weight)


@pytest.mark.parametrize(
    ("name", "make"),
    [("function", with_momentum), case("adam", optimisers("Adam(0.01)"), id="Adam")],
)
def test_a_checkpoint_of_format_1_continues(name, make):
    """Each file has a model and its optimiser after 5 steps. Never write them again."""
    resumed, uninterrupted = smooth(), smooth()
    optimizer = make(resumed.parameters())
    saved = torch.load(ROOT / f"tests/data/optimizer-1-{name}.pt", weights_only=True)
    assert saved["optimizer"]["format_version"] == 1
    resumed.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(resumed, optimizer, 5)
    train(uninterrupted, make(uninterrupted.parameters()), 10)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: {"state": {}, "param_groups": []}, "not the state_dict of a JuliaOptimizer"),
        (lambda saved: saved | {"format_version": 3}, "Upgrade"),
        (lambda saved: saved | {"rule": "Adam"}, "rule Adam"),
        (lambda saved: saved | {"param_groups": saved["param_groups"] * 2}, "number of parameter"),
    ],
)
def test_a_foreign_checkpoint_is_refused_and_changes_nothing(spoil, cause):
    model = small()
    optimizer = with_momentum(model.parameters())
    train(model, optimizer, 2)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(spoil(before))
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])


def test_loading_shares_no_memory_with_the_checkpoint():
    model = small()
    first, second = with_momentum(model.parameters()), with_momentum(model.parameters())
    train(model, first, 1)
    before = copy.deepcopy(first.state_dict())
    second.load_state_dict(first.state_dict())
    train(model, second, 1)
    torch.testing.assert_close(first.state_dict()["state"], before["state"])


def test_a_step_between_forward_and_backward_is_an_error():
    model = small()
    optimizer = with_momentum(model.parameters())
    loss(model, X).backward()
    stale = loss(model, X)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        ("(x, dx) -> x .- dx", {}, "Update in place"),
        ("x -> nothing", {}, "neither"),
        ("(x, dx) -> nothing", {"lr": 0.1}, "no option `lr`"),
        ('(x, dx, state) -> (state["f"] = sin; nothing)', {}, "checkpoint cannot hold"),
        ("Ref(1)", {}, "not a rule"),
        ("Float32", {}, "not a rule"),
    ],
)
def test_a_bad_rule_is_explained(rule, options, cause):
    model = smooth()
    with pytest.raises(JuliaError, match=cause):
        train(model, JuliaOptimizer(model.parameters(), seval(rule), **options), 1)
    torch.testing.assert_close(model.state_dict(), smooth().state_dict())


@pytest.mark.ecosystem
def test_an_option_that_the_rule_lacks_is_not_ignored():
    model = small()
    optimizer = optimisers("Adam()")([{"params": model.parameters(), "weight_decay": 0.1}])
    with pytest.raises(JuliaError, match="choose among betas, eps, lr"):
        train(model, optimizer, 1)


def test_what_is_not_julias_is_refused():
    with pytest.raises(TypeError, match="seval"):
        JuliaOptimizer(small().parameters(), "Adam()")
    with pytest.raises(JuliaError, match="Python object"):
        JuliaOptimizer(small().parameters(), print)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"state": None}, "state is a NoneType"),
        ({"state": {0: [1]}}, "not a dict of tensors"),
        ({"state": {7: {}}}, "in no parameter group"),
        ({"param_groups": [{"lr": 9.0}]}, "not a list of groups"),
        ({"param_groups": [{"lr": "fast", "params": [0]}]}, "lr is 'fast'"),
        ({"param_groups": [{"eps": 1.0, "params": [0]}]}, "no option `eps`"),
        ({"state": {0: {"velocity": torch.ones(1)}}, "shapes": [[1]]}, r"had the shape \[1\]"),
    ],
)
def test_a_damaged_checkpoint_changes_neither_options_nor_state(damage, cause):
    weight = torch.ones(3, requires_grad=True)
    weight.grad, optimizer = torch.ones(3), with_momentum([weight])
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 9.0
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved | damage)
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert optimizer.state[weight]["velocity"].tolist() == [1, 1, 1]


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    "spoil", [lambda state: state.pop("3.1"), lambda state: state.update({"2": torch.ones(1)})]
)
def test_a_rule_knows_its_own_state_in_a_checkpoint_with_no_shapes(spoil):
    optimizer = optimisers("Adam(0.01)")(smooth().parameters())
    saved = torch.load(ROOT / "tests/data/optimizer-1-adam.pt", weights_only=True)["optimizer"]
    spoil(saved["state"][1])
    with pytest.raises(ValueError, match="for parameter 1, the state"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


def test_a_step_crosses_into_julia_once(monkeypatch):
    weights = [torch.ones(2, requires_grad=True) for _ in range(50)]
    sum(weight.sum() for weight in weights).backward()
    optimizer = with_momentum([{"params": weights[:20]}, {"params": weights[20:]}])
    crossings, call = [], pybridge._gate.thread.call
    monkeypatch.setattr(pybridge._gate.thread, "call", lambda *a: crossings.append(1) or call(*a))
    optimizer.step()
    assert len(crossings) == 1 and all(w.equal(torch.full((2,), 0.95)) for w in weights)


@pytest.mark.parametrize("result", ["(state, x .- dx)", "(; x = x .- dx)", "[x .- dx]"])
def test_new_weights_inside_a_result_are_refused(result):
    model = smooth()
    with pytest.raises(JuliaError, match="Update in place"):
        train(model, JuliaOptimizer(model.parameters(), seval(f"(x, dx, state) -> {result}")), 1)


def test_a_wrong_option_of_a_later_group_changes_no_weight():
    model = smooth()
    optimizer = with_momentum(groups(model))
    optimizer.param_groups[1]["eps"] = 1
    with pytest.raises(JuliaError, match="no option `eps`"):
        train(model, optimizer, 1)
    torch.testing.assert_close(model.state_dict(), smooth().state_dict())


def test_a_gradient_that_the_rule_keeps_is_an_ordinary_handle():
    rule, total = seval(
        "let kept = []; (x, dx) -> (push!(kept, keep(dx)); x), () -> sum(pop!(kept)) end"
    )
    weight = torch.ones(1000, requires_grad=True)
    weight.grad = torch.ones(1000)
    JuliaOptimizer([weight], rule).step()
    assert not weight.grad.untyped_storage().resizable()
    weight.grad = None
    assert pybridge.stats()["borrowed"] == 1 and total() == 1000
    pybridge.reclaim()
    assert pybridge.stats()["borrowed"] == 0


def stepped_once(rule, dtype=torch.float32, **options):
    weight = torch.zeros(3, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = JuliaOptimizer([weight], seval(rule), **options)
    optimizer.step()
    return optimizer


SUMS = '(x, dx, s) -> (v = get!(() -> zero(x), s, "v"); v .+= dx; x .-= v)'
SIGNS = SUMS.replace(".-= v", ".-= sign.(v)")
WRAPPED = "(inner -> (x, dx, s) -> inner(x, dx, s))({})"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SUMS, SIGNS),
        (
            SUMS.replace("(x, dx, s) ->", "sums!(x, dx, s) ="),
            SUMS.replace("(x, dx, s) ->", "other!(x, dx, s) ="),
        ),
        (WRAPPED.format(SUMS), WRAPPED.format(SIGNS)),
        case(
            *(f"using Optimisers; MixedPrecision({rule}())" for rule in ("Momentum", "Nesterov")),
            id="wrapped",
        ),
    ],
)
def test_another_rules_checkpoint_is_refused_though_its_state_has_the_same_form(first, second):
    if "Optimisers" in first:
        need_julia_package("Optimisers")
    saved, other = stepped_once(first).state_dict(), stepped_once(second)
    stepped_once(first).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"is of the rule .* delete the checkpoint's entry"):
        other.load_state_dict(saved)
    del saved["identity"]
    other.load_state_dict(saved)


def test_an_anonymous_rule_has_one_identity_in_every_process_and_on_every_julia():
    """Stored checkpoints hold this text, so it must not change."""
    rule = """
    import LinearAlgebra
    let decay = 0.5
        function (x, dx, state; lr::Real = 0.1, eps = sqrt(1e-16))
            v = get!(() -> zero(x), state, "v")
            @. v = decay * v + dx^2
            for _ in 1:2
                map!(x, x, v) do a, b
                    a - lr * tanh(b) / LinearAlgebra.norm(eps)
                end
            end
        end
    end"""
    expected = "an anonymous function that uses * * + - / : ^ get! map! sqrt tanh zero"
    optimizer = stepped_once(rule)
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert each.state_dict()["identity"] == expected


@pytest.mark.parametrize("key", ["0", "0.v", "weight"])
def test_state_under_a_key_that_became_a_string_resumes_or_is_refused(key):
    saved, resumed = stepped_once(SUMS).state_dict(), stepped_once(SUMS)
    saved["state"] = {key: {"v": torch.full((3,), 5.0)}}
    if key != "weight":
        del saved["dtypes"]  # which older checkpoints lack
    if key == "0":
        resumed.load_state_dict(saved)
    else:
        with pytest.raises(ValueError, match=r"no parameter group|under another key"):
            resumed.load_state_dict(saved)
    resumed.step()
    assert resumed.param_groups[0]["params"][0].tolist() == [-7 if key == "0" else -3] * 3


@pytest.mark.parametrize(
    ("rule", "cure"),
    [("(x, dx; lr = 1) -> x .-= lr .* dx", "Pass one"), ("(x, dx) -> x .-= dx", "the keyword lr")],
)
def test_a_scheduler_with_no_rate_to_change_says_to_pass_one(rule, cure):
    optimizer = stepped_once(rule)
    twin = copy.deepcopy(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for each in (stepped_once(rule), optimizer, twin):
        with pytest.raises(KeyError, match=f"JuliaOptimizer has no lr.*{cure}"):
            StepLR(each, 1)
    assert type(copy.deepcopy(twin.param_groups[0])) is dict


def test_a_group_that_had_no_rate_still_follows_the_dict_that_it_was_given_as():
    group = {"params": [weight := torch.zeros(1, requires_grad=True)]}
    optimizer = JuliaOptimizer([group], seval("(x, dx; lr = 1) -> x .-= lr .* dx"))
    weight.grad, group["lr"] = torch.ones(1), 4
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    assert weight.item() == -6
