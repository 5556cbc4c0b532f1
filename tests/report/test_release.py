"""`release`, `to_host`, `assert_no_leaks` and `isolated`."""

import collections
import dataclasses
import os
import signal
import sys
import threading
import types
import weakref

import pytest
import torch
from children import run
from torch import nn

import pybridge
from pybridge import seval


def storage_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def test_release_empties_a_model_its_optimizer_and_its_output():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.cache = [torch.ones(1)]
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    output, weight = model(torch.randn(3, 4)), model[0].weight
    watches = [
        storage_of(tensor)
        for tensor in (weight, weight.grad, model[1].running_mean, model.cache[0], output)
    ]
    watches.append(storage_of(optimizer.state[weight]["exp_avg"]))
    pybridge.release(model, optimizer, {"results": [output]}, None)
    pybridge.release(model)
    assert [watch() for watch in watches] == [None] * 6
    for use in (lambda: model(torch.ones(3, 4)), optimizer.step, output.sum, lambda: weight + 1):
        with pytest.raises(RuntimeError, match=r"emptied by pybridge\.release"):
            use()
    assert repr(weight) == "<released tensor>"


def test_release_spares_memory_that_an_alias_uses():
    tensor = torch.arange(100_000.0)
    view, array, watch = tensor[1:3], tensor.numpy(), storage_of(tensor)
    handle = seval("x -> Ref(keep(x))")(tensor)
    pybridge.release(tensor)
    assert [torch.zeros(100_000) for _ in range(20)]
    assert (view.tolist(), array[3], seval("h -> h[][5]")(handle)) == ([1, 2], 3, 4)
    del array
    pybridge.release(view, handle)
    assert watch() is None
    with pytest.raises(RuntimeError, match="emptied"):
        seval("sum")(tensor)


def test_a_graph_that_saved_a_released_tensor_throws():
    weight, x = torch.ones(1, requires_grad=True), torch.ones(1)
    output = weight * x
    pybridge.release(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.backward()


def test_releasing_a_model_closes_its_objective():
    model = nn.Linear(2, 1)
    objective = pybridge.Objective(model, lambda model: model.weight.sum())
    pybridge.release(model)
    with pytest.raises(RuntimeError, match="its model was released"):
        objective()


def test_a_bad_argument_releases_nothing():
    tensor = torch.ones(1)
    with pytest.raises(TypeError, match="cannot release a str"):
        pybridge.release(tensor, "model")
    assert tensor.item() == 1


def test_to_host_copies_nested_results_and_pins_nothing():
    @dataclasses.dataclass(frozen=True)
    class Result:
        value: torch.Tensor

    pair = collections.namedtuple("Pair", "left right")
    large = torch.ones(1000, requires_grad=True).exp()
    watch = storage_of(large)
    nested = {"a": [pair(large[:1], "text")], "b": Result(large.sum()), "c": large.max(dim=0)}
    nested["self"] = nested
    copied = pybridge.to_host(nested)
    assert nested["b"].value.requires_grad
    nested.clear()
    del large
    assert watch() is None
    assert (copied["a"][0].left.shape, copied["a"][0].right) == ((1,), "text")
    assert copied["self"] is copied and not copied["c"].values.requires_grad


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


def test_release_searches_a_trainer_and_spares_its_data():
    model, data = nn.Linear(2, 2), torch.utils.data.TensorDataset(torch.ones(3))
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    losses = collections.deque([torch.ones(1)])
    namespace = {"__builtins__": {}, "mine": torch.ones(1)}
    trainer = types.SimpleNamespace(
        scheduler=scheduler, log=Slotted(losses), data=data, namespace=namespace
    )
    watches = [storage_of(model.weight), storage_of(losses[0])]
    pybridge.release(trainer)
    assert [watch() for watch in watches] == [None, None]
    assert (data[0][0].item(), namespace["mine"].item()) == (1, 1)


def test_release_frees_what_only_a_module_holds_and_keeps_what_it_shares():
    model, teacher, mine = nn.Linear(2, 2), nn.Linear(2, 2), [torch.ones(1)]
    only_its = [torch.ones(1), torch.ones(1)]
    watches = list(map(storage_of, only_its))
    model.register_forward_hook(lambda *_, held=(only_its[0], mine): None)
    model.helper = types.SimpleNamespace(cache=only_its[1], teacher=teacher)
    model.config = config = types.SimpleNamespace(width=2)
    del only_its
    pybridge.release(model)
    assert [watch() for watch in watches] == [None, None]
    assert (teacher(torch.ones(2)).shape, mine[0].item(), model.config) == ((2,), 1, config)


def test_to_host_copies_the_objects_that_hold_tensors_and_no_others():
    output = torch.ones(3, requires_grad=True).exp()
    model, config = nn.Linear(1, 1), types.SimpleNamespace(width=2)
    result = types.SimpleNamespace(inner=Slotted({output}), model=model, config=config)
    result.recent, result.itself = collections.deque([output], maxlen=2), result
    copied = pybridge.to_host(result)
    assert copied.inner.value == {copied.recent[0]} and copied.recent.maxlen == 2
    assert copied.recent[0].grad_fn is None and result.recent[0] is output
    assert copied.itself is copied and copied.model is model and copied.config is config


@pytest.mark.slow
def test_an_encoder_decoders_output_with_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, vocab_size=8)
    tokens = torch.ones(1, 4, dtype=torch.long)
    output = transformers.T5Model(config)(tokens, decoder_input_ids=tokens, use_cache=True)
    copied = pybridge.to_host(output)
    keys, kept = (x.past_key_values.cross_attention_cache.layers[0].keys for x in (output, copied))
    assert kept.grad_fn is None and torch.equal(kept, keys)
    watch = storage_of(keys)
    del keys
    pybridge.release(output)
    assert watch() is None and kept.isfinite().all()


def test_assert_no_leaks():
    hoard = []
    with pybridge.assert_no_leaks():
        seval("x -> (keep(x); copy(x))")(torch.ones(10))
    with pytest.raises(AssertionError, match=r"hoard: 40 B more"), pybridge.assert_no_leaks():
        hoard.append(torch.ones(10))
    with pytest.raises(AssertionError, match="held by Julia: 1 more"), pybridge.assert_no_leaks():
        hoard.append(seval("x -> Ref(keep(x))")(hoard[0]))


@pytest.mark.no_julia
def test_the_pytest_fixture(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import torch\nhoard = []\n"
        "def test_clean(no_leaks):\n    local = torch.ones(5)\n"
        "def test_leaky(no_leaks):\n    hoard.append(torch.ones(5))\n"
    )
    output = run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, status=1).stdout
    assert "2 passed, 1 error" in output and "test_user.hoard: 20 B more" in output


@pytest.mark.no_julia
def test_isolated_runs_a_local_function_in_another_process():
    offset = torch.ones(2)

    def work(x, *, scale):
        return os.getpid(), x.requires_grad_() * scale + offset

    process, result = pybridge.isolated(work, torch.ones(2), scale=2)
    assert process != os.getpid()
    assert (result.tolist(), result.requires_grad) == ([3, 3], False)


@pytest.mark.no_julia
def test_isolated_brings_errors_back():
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(make):
        raise make()

    with pytest.raises(KeyError, match="in fail"):
        pybridge.isolated(fail, lambda: KeyError("missing"))
    with pytest.raises(RuntimeError, match="Unpicklable: ab"):
        pybridge.isolated(fail, lambda: Unpicklable("a", "b"))
    with pytest.raises(TypeError, match="cannot be copied to another"):
        pybridge.isolated(print, threading.Lock())
    with pytest.raises(TypeError, match="cannot be copied back"):
        pybridge.isolated(lambda: threading.Lock())


@pytest.mark.no_julia
def test_isolated_reports_a_child_that_dies():
    with pytest.raises(ChildProcessError, match=r"SIGKILL.*out-of-memory"):
        pybridge.isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ChildProcessError, match="status 3"):
        pybridge.isolated(sys.exit, 3)
