"""What torch asks of an optimiser: its flags, its hooks, its checks, and copies."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from test_on_device import optimisers
from test_optimizer import MOMENTUM
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from pybridge import JuliaError, JuliaOptimizer, seval

MODES = [{}, {"on_device": True}, {"in_backward": True}]
each_mode = pytest.mark.parametrize("mode", MODES, ids=["host", "on_device", "in_backward"])


@pytest.fixture(scope="module")
def rule():
    return seval(MOMENTUM)


def weights(dtype=torch.float32):
    return [torch.arange(1.0, n).to(dtype).requires_grad_() for n in (4, 3)]


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def stepped(optimizer, steps=3, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(
            (p - (2j if p.is_complex() else 0.5)).abs().square().sum()
            for p in parameters(optimizer)
        ).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [p.detach().clone() for p in parameters(optimizer)]


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@each_mode
@pytest.mark.parametrize("where", ["keyword", "group", "added", "checkpoint"])
def test_maximize_climbs_as_torchs_does(rule, mode, where):
    def run(make):
        first, second = weights()
        groups = [{"params": [first]}, {"params": [second], "maximize": True}]
        optimizer = make(groups if where == "group" else [first], maximize=where == "keyword")
        if where == "added":
            optimizer.add_param_group(groups[1])
        if where == "checkpoint":
            optimizer.load_state_dict(make([second], maximize=True).state_dict())
        return stepped(optimizer)

    options = {"lr": 0.1, "momentum": 0.5}
    ours = run(lambda params, **more: JuliaOptimizer(params, rule, **mode, **options, **more))
    theirs = run(lambda params, **more: torch.optim.SGD(params, **options, **more))
    torch.testing.assert_close(ours, theirs)
    assert ours[-1][0] > 1


@pytest.mark.parametrize("on_device", [False, True])
def test_maximize_leaves_every_kind_of_gradient_as_it_was(on_device):
    shared = torch.tensor([1.0, 0.0])
    gradients = [shared, shared, shared.to_sparse(), shared.bfloat16(), (shared * 1j).conj()]
    params = [torch.zeros(2, dtype=g.dtype, requires_grad=True) for g in gradients]
    for parameter, gradient in zip(params, gradients, strict=True):
        parameter.grad = gradient
    before = [g.to_dense().clone() for g in gradients]
    descent = seval("(x, dx) -> x .-= dx")
    JuliaOptimizer(params, descent, maximize=True, on_device=on_device).step()
    assert_same(params, before)
    assert_same([p.grad.to_dense() for p in params], before)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("(x, dx; maximize) -> x .-= (maximize ? -3 : 1) .* dx", 3),
        ("(x, dx; more...) -> x .-= (more[:maximize] ? -1 : 1) .* dx", 1),
        ("(x, dx; more...) -> x .-= dx", 1),
    ],
)
def test_maximize_is_applied_once_whoever_heeds_it(code, expected):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    JuliaOptimizer([weight], seval(code), maximize=True).step()
    assert weight.item() == expected


def test_flags_that_ask_for_nothing_and_a_users_own_keys_change_nothing(rule):
    flags = {"foreach": True, "fused": False, "capturable": False, "differentiable": False}
    flags |= {"nesterov": False, "weight_decay": 0.0}
    expected = stepped(JuliaOptimizer(weights(), rule, lr=0.1))
    assert_same(stepped(JuliaOptimizer(weights(), rule, lr=0.1, **flags)), expected)
    group = {"params": weights(), "name": "head", **flags}
    assert_same(stepped(JuliaOptimizer([group], rule, lr=0.1)), expected)


@pytest.mark.parametrize("name", ["capturable", "differentiable", "nesterov", "amsgrad", "etas"])
def test_an_option_that_would_be_ignored_is_refused_by_name(rule, name):
    refused = pytest.raises((ValueError, JuliaError), match=f"`{name}`")
    params = weights()
    with refused:
        JuliaOptimizer(params, rule, lr=0.1, **{name: True})
    with refused:
        stepped(JuliaOptimizer([{"params": params, name: True}], rule, lr=0.1))
    optimizer = JuliaOptimizer(params, rule, lr=0.1)
    optimizer.param_groups[0][name] = True
    with refused:
        stepped(optimizer)
    with refused:
        JuliaOptimizer(params, rule, lr=0.1).load_state_dict(optimizer.state_dict())
    assert_same(params, weights())


def test_a_name_that_may_be_a_wrappers_gets_a_warning_at_the_users_line(rule):
    with pytest.warns(UserWarning, match="`rho` has no effect") as caught:
        stepped(JuliaOptimizer([{"params": weights(), "rho": 0.05}], rule, lr=0.1))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -0.1},
        {"lr": float("nan")},
        {"lr": torch.tensor([-1.0])},
        {"eps": -1.0},
        {"weight_decay": -1},
        {"betas": (0.9, 1.0)},
        {"betas": (torch.tensor(-0.5), torch.tensor(0.5))},
    ],
)
def test_a_value_that_torch_refuses_is_refused(options):
    anything = seval("(x, dx; options...) -> nothing")
    with pytest.raises(ValueError, match="Invalid"):
        torch.optim.Adam(weights(), **options)
    with pytest.raises(ValueError, match=f"Invalid .*`{next(iter(options))}`"):
        JuliaOptimizer(weights(), anything, **options)


def test_a_rate_that_becomes_nan_changes_no_weight(rule):
    optimizer = JuliaOptimizer([{"params": [p]} for p in weights()], rule, lr=0.1)
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="Invalid learning rate"):
        stepped(optimizer)
    assert_same(parameters(optimizer), weights())


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_tensors_of_one_element_reach_the_rule_as_numbers_under_a_scheduler(shape):
    typed = seval("(x, dx; lr::Real, betas::NTuple{2, Real}) -> x .-= lr * sum(betas) .* dx")

    def run(number):
        betas = number(0.5), number(0.25)
        optimizer = JuliaOptimizer(weights(), typed, lr=number(0.25), betas=betas)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return stepped(optimizer, 3, StepLR(optimizer, 1, 0.5))

    assert_same(run(lambda value: torch.full(shape, value)), run(float))


def test_a_function_may_have_a_rate_for_each_element(rule):
    optimizer = JuliaOptimizer(weights()[1:], rule, lr=torch.tensor([0.0, 0.5]))
    assert stepped(optimizer, 1)[0].tolist() == [1, 0.5]


def test_the_hooks_of_state_dict_see_all_of_it_and_have_the_last_word(rule):
    optimizer, seen = JuliaOptimizer(weights(), rule, lr=0.1), []
    stepped(optimizer)
    optimizer.register_state_dict_pre_hook(lambda o: o.state.update(epoch=7))
    optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(saved["rule"]))
    with optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved}):
        (saved,) = optimizer.state_dict().values()
    resumed = JuliaOptimizer(weights(), rule, lr=0.1)
    resumed.load_state_dict(saved)
    assert seen == ["function"] and resumed.state["epoch"] == 7
    optimizer.register_state_dict_post_hook(
        lambda _, saved: {key: saved[key] for key in ("state", "param_groups")}
    )
    resumed.load_state_dict(optimizer.state_dict())


def test_the_hooks_of_loading_come_before_the_checks_and_after_the_state(rule):
    theirs = torch.optim.SGD(weights(), lr=0.1, momentum=0.5)
    stepped(theirs)
    ours, seen = JuliaOptimizer(copy.deepcopy(parameters(theirs)), rule, lr=1.0), []

    def renamed(_, saved):
        state = {i: {"velocity": s["momentum_buffer"]} for i, s in saved["state"].items()}
        return {"state": state, "param_groups": saved["param_groups"]}

    ours.register_load_state_dict_pre_hook(renamed)
    ours.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)), prepend=True)
    with pytest.raises(ValueError, match="not the state_dict of a JuliaOptimizer"):
        ours.load_state_dict(theirs.state_dict())
    assert not seen and not ours.state and ours.param_groups[0]["lr"] == 1
    ours.load_state_dict(theirs.state_dict() | {"format_version": 1, "rule": "function"})
    assert seen == [2]
    torch.testing.assert_close(stepped(ours), stepped(theirs))


def test_a_step_hook_can_replace_the_closure(rule):
    optimizer, seen = JuliaOptimizer(weights(), rule, lr=0.1), []
    optimizer.register_step_pre_hook(lambda _, args, __: (args, {"closure": lambda: 5}))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    assert optimizer.step() == 5 and seen == ["after"]


def test_names_stay_through_checkpoints_with_and_without_them(rule):
    named = JuliaOptimizer(zip("ab", weights(), strict=True), rule, lr=0.1)
    plain = JuliaOptimizer(weights(), rule, lr=0.1)
    assert_same(stepped(named), stepped(plain))
    named.load_state_dict(plain.state_dict())
    plain.load_state_dict(through_a_file(named.state_dict()))
    assert plain.param_groups[0]["param_names"] == ["a", "b"]
    assert_same(stepped(named), stepped(plain))


def assert_copies_continue(optimizer):
    scheduler = StepLR(optimizer, 2, 0.5)
    before = stepped(optimizer, 3, scheduler)
    pair = optimizer, scheduler
    copies = copy.deepcopy(pair), pickle.loads(pickle.dumps(pair)), through_a_file(pair, False)
    results = [stepped(twin, 3, its_scheduler) for twin, its_scheduler in copies]
    assert_same(parameters(optimizer), before)
    assert_same(results, [stepped(optimizer, 3, scheduler)] * 3)
    for twin, _ in copies:
        assert [p.grad is None for p in parameters(twin)] == [bool(optimizer._hooks)] * 2
        assert twin._on_device == optimizer._on_device


@each_mode
def test_a_copy_continues_alike_and_apart(rule, mode):
    assert_copies_continue(JuliaOptimizer(weights(), rule, lr=0.1, momentum=0.5, **mode))


def assert_resumes(make, dtype):
    first = make(weights(dtype))
    second = make([p.requires_grad_() for p in stepped(first)])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(stepped(first), stepped(second))
    return second


@pytest.mark.parametrize("on_device", [False, True])
def test_every_kind_of_number_in_the_state_resumes_exactly(on_device):
    mixed = seval("""
    function (x, dx, state)
        state["mean"] = get(state, "mean", 0) / 3 + sum(dx)
        state["half"] = Float16(get(state, "half", 1) / 3)
        state["odd"] = !get(state, "odd", false)
        state["seed"] = get(state, "seed", 1) % UInt64 * 0xf000000000000003
        rate = state["half"] + state["odd"] / 100 + state["seed"] / 1e21
        x .-= rate * state["mean"] / 10
        return nothing
    end""")
    assert_resumes(lambda p: JuliaOptimizer(p, mixed, on_device=on_device), torch.complex64)


@pytest.fixture(scope="module")
def scaled():
    optimisers("nothing")
    seval("""
    struct Scaled{R} <: Optimisers.AbstractRule
        rule::R
        epsilon::Float64
    end
    Optimisers.init(o::Scaled, x::AbstractArray) = Optimisers.init(o.rule, x)
    function Optimisers.apply!(o::Scaled, state, x, dx)
        state, change = Optimisers.apply!(o.rule, state, x, dx)
        return state, o.epsilon .* change
    end""")


@pytest.mark.ecosystem
class TestOptimisers:
    @each_mode
    def test_a_copy_continues(self, mode):
        assert_copies_continue(JuliaOptimizer(weights(), optimisers("O.Adam(0.1)"), **mode))

    @pytest.mark.parametrize("on_device", [False, True])
    def test_maximize_comes_before_the_decay(self, on_device):
        options = {"lr": 0.1, "weight_decay": 0.5, "maximize": True}
        ours = JuliaOptimizer(weights(), optimisers("O.AdamW()"), on_device=on_device, **options)
        torch.testing.assert_close(stepped(ours), stepped(torch.optim.AdamW(weights(), **options)))

    @pytest.mark.filterwarnings("ignore:a complex parameter")
    @pytest.mark.parametrize(
        ("code", "dtype"),
        [
            ("O.Adam(0.1)", torch.complex64),
            ("O.Descent(1 // 10)", torch.float32),
            ("O.MixedPrecision(O.Adam(0.1))", torch.bfloat16),
        ],
    )
    def test_it_resumes_exactly(self, code, dtype):
        assert_resumes(lambda params: JuliaOptimizer(params, optimisers(code)), dtype)

    @pytest.mark.parametrize(
        "code",
        [
            "O.MixedPrecision(O.Adam(0.5f0))",
            "O.MixedPrecision(Float64, O.OptimiserChain(O.AccumGrad(1), O.Adam(0.5f0)))",
            "O.OptimiserChain(O.ClipGrad(99), O.OptimiserChain(Scaled(O.Adam(0.5f0), 1.0)))",
        ],
    )
    def test_a_scheduler_works_through_wrappers(self, code, scaled):
        ours = JuliaOptimizer(weights(), optimisers(code), betas=(0.5, 0.9))
        theirs = torch.optim.Adam(weights(), 0.5, (0.5, 0.9))
        torch.testing.assert_close(*(stepped(o, 3, StepLR(o, 1, 0.3)) for o in (ours, theirs)))
        master = ours.state[parameters(ours)[0]].get("1")
        assert ("Float64" in code) == (master is not None and master.dtype == torch.float64)

    @pytest.mark.parametrize("on_device", [False, True])
    def test_mixed_precision_takes_a_scalar(self, on_device):
        first, second = (torch.tensor(2.0, requires_grad=True) for _ in range(2))
        rule = optimisers("O.MixedPrecision(O.Adam(0.1))")
        ours = JuliaOptimizer([first], rule, on_device=on_device)
        stepped(ours)
        ours.load_state_dict(ours.state_dict())
        torch.testing.assert_close(stepped(ours), stepped(torch.optim.Adam([second], 0.1), 6))

    def test_a_wrappers_own_field_comes_first(self, scaled):
        ours = JuliaOptimizer(weights(), optimisers("Scaled(O.Adam(0.2), 1.0)"), eps=0.5)
        torch.testing.assert_close(stepped(ours), stepped(torch.optim.Adam(weights(), 0.1)))

    def test_a_checkpoint_with_no_options_gets_the_rules_own(self):
        optimizer = JuliaOptimizer(weights(), optimisers("O.MixedPrecision(O.Adam(0.25))"), lr=1.0)
        optimizer.load_state_dict(optimizer.state_dict() | {"param_groups": [{"params": [0, 1]}]})
        assert optimizer.param_groups[0]["lr"] == 0.25

    @pytest.mark.parametrize(
        "options", [{"lr": torch.ones(2)}, {"lr": "fast"}, {"betas": 0.9}, {"betas": (0.1,) * 3}]
    )
    def test_a_value_of_the_wrong_kind_is_refused_at_once(self, options):
        with pytest.raises(ValueError, match=next(iter(options))):
            JuliaOptimizer(weights(), optimisers("O.Adam()"), **options)

    @pytest.mark.parametrize(
        ("code", "theirs", "name", "differs"),
        [
            ("O.AdamW(0.1)", "AdamW", "weight_decay", False),
            ("O.AdamW(0.1; couple = false)", "AdamW", "weight_decay", True),
            ("O.OptimiserChain(O.WeightDecay(), O.Adam(0.1))", "Adam", "weight_decay", False),
            ("O.OptimiserChain(O.Adam(0.1), O.WeightDecay())", "AdamW", "weight_decay", True),
            ("O.OptimiserChain(O.SignDecay(), O.Descent(0.1))", "SGD", "weight_decay", True),
            ("O.Momentum(0.1)", "SGD", "momentum", False),
            ("O.Adam(0.1)", "Adam", "eps", False),
            ("O.RMSProp(0.1, 0.99)", "RMSprop", "eps", False),
            ("O.AdaGrad(0.1)", "Adagrad", "eps", True),
            ("O.AdaMax(0.1)", "Adamax", "eps", True),
            ("O.RAdam(0.1)", "RAdam", "eps", True),
            ("O.NAdam(0.1)", "NAdam", "betas", True),
        ],
    )
    def test_a_warning_comes_just_where_the_result_is_not_torchs(self, code, theirs, name, differs):
        options = {name: (0.5, 0.9) if name == "betas" else 0.5}
        expected = stepped(getattr(torch.optim, theirs)(weights(), lr=0.1, **options), 8)[0]
        with warnings.catch_warnings(record=True, action="always") as caught:
            optimizer = JuliaOptimizer(weights(), optimisers(code), **options)
            assert len(caught) == differs
            found = stepped(optimizer, 8)[0]
        assert [f"`{name}` does not mean" in str(w.message) for w in caught] == [True] * differs
        assert torch.allclose(found, expected, atol=1e-4) != differs

    @pytest.mark.parametrize(("code", "name"), [("O.Momentum()", "lr"), ("O.Adam()", "betas")])
    def test_a_change_that_acts_otherwise_gets_one_warning(self, code, name):
        optimizer = JuliaOptimizer(weights(), optimisers(code))
        scheduler = OneCycleLR(optimizer, 0.1, 10)
        with pytest.warns(UserWarning, match=f"`{name}` has changed") as caught:
            stepped(optimizer, 5, scheduler)
        assert len(caught) == 1

    def test_what_is_set_later_or_by_julias_name_gets_a_warning(self):
        optimizer = JuliaOptimizer(weights(), optimisers("O.AdamW(couple = false)"))
        stepped(optimizer)
        optimizer.param_groups[0]["weight_decay"] = 0.1
        with pytest.warns(UserWarning, match="`weight_decay` does not mean"):
            stepped(optimizer)
        with pytest.warns(UserWarning, match="`eta` has no effect.*`lr`"):
            optimizer.add_param_group({"params": weights(), "eta": 0.5})

    @pytest.mark.parametrize(("code", "differs"), [("Adam", True), ("Momentum", False)])
    def test_a_complex_weight_that_is_not_two_real_ones_gets_a_warning(self, code, differs):
        whole, rule = torch.tensor([1 + 3j], requires_grad=True), optimisers(f"O.{code}(0.1)")
        parts = torch.tensor([[1.0, 3.0]], requires_grad=True)
        whole.grad, parts.grad = whole.detach().clone(), parts.detach().clone()
        with warnings.catch_warnings(record=True, action="always") as caught:
            JuliaOptimizer([parts], rule).step()
            JuliaOptimizer([whole], rule).step()
        assert ["complex" in str(w.message) for w in caught] == [True] * differs
        assert torch.allclose(torch.view_as_real(whole), parts) != differs
