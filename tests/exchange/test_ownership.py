"""Who holds what, seen from Python."""

import weakref

import numpy
import pytest
import torch
from fixtures import Producer

import pybridge
from pybridge import JuliaError, seval


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    "code",
    [
        "sum",
        "x -> x .*= 2",
        "x -> view(x, 2:3)",
        "x -> (global stashed = x; nothing)",
        "x -> x[99]",
        'x -> PyBridge.pyimport("torch").neg(x)',
        'x -> try PyBridge.pyimport("torch").cat(x) catch end',
    ],
)
def test_an_argument_dies_at_del(code):
    function, tensor = seval(code), torch.ones(4)
    watches = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
    try:
        function(tensor)
    except JuliaError as error:
        assert error.type == "BoundsError"
    del tensor
    assert [watch() for watch in watches] == [None, None]


@pytest.mark.usefixtures("no_collector")
def test_any_producer_is_released_when_the_call_returns():
    producer, array = Producer(), numpy.ones(6)
    watch = weakref.ref(array)
    assert seval("(a, b) -> sum(a) + sum(b)")(producer, array) == 21
    del array
    assert (producer.exported, producer.deleted, watch()) == (1, 1, None)


@pytest.mark.usefixtures("no_collector")
def test_earlier_arguments_are_released_when_a_later_one_is_refused():
    producer = Producer()
    with pytest.raises(JuliaError, match="meta tensor"):
        seval("+")(producer, torch.ones(1, device="meta"))
    assert (producer.exported, producer.deleted) == (1, 1)


def test_an_argument_that_was_not_kept_is_released():
    total = seval("x -> () -> sum(x)")(torch.ones(2))
    with pytest.raises(JuliaError, match=r"call `keep\(x\)`") as caught:
        total()
    assert caught.value.type == "ReleasedError"


@pytest.mark.usefixtures("no_collector")
def test_a_kept_argument_lasts_until_its_release():
    before, producer = pybridge.stats(), Producer()
    seval("x -> (global kept = keep(x); nothing)")(producer)
    assert pybridge.stats()["borrowed_bytes"] == before["borrowed_bytes"] + 24
    assert (seval("sum(kept)"), producer.deleted) == (15, 0)
    seval("release!(kept)")
    assert (pybridge.stats(), producer.deleted) == (before, 1)


@pytest.mark.usefixtures("no_collector")
def test_the_ledger_follows_a_lent_array_to_its_last_alias():
    before = pybridge.stats()
    piece = seval("zeros(100)")[:2]
    assert pybridge.stats()["lent_bytes"] == before["lent_bytes"] + 800
    del piece
    assert pybridge.stats() == before


def test_a_returned_argument_outlives_the_original():
    back = seval("x -> view(x, 2:3)")(torch.arange(100_000.0))
    pybridge.reclaim()
    assert [torch.zeros(100_000) for _ in range(20)]
    assert back.tolist() == [1, 2]


@pytest.mark.usefixtures("no_collector")
def test_scope_releases_what_julia_made_unless_kept():
    box = seval("make -> Ref(borrow(make()))")
    dropped, kept = Producer(), Producer()
    with pytest.raises(ZeroDivisionError), pybridge.scope():
        boxes = box(lambda: dropped), pybridge.keep([box(lambda: kept)])[0]
        tensor = seval("[1, 2]")
        assert dropped.deleted == 0
        raise ZeroDivisionError
    assert (dropped.deleted, kept.deleted, tensor.tolist()) == (1, 0, [1, 2])
    seval("release!")(boxes[1])
    assert kept.deleted == 1


def test_scopes_may_end_in_any_order():
    box, producer = seval("make -> Ref(borrow(make()))"), Producer()

    def generator():
        with pybridge.scope():
            yield

    first, second = generator(), generator()
    next(first), next(second)
    held = box(lambda: producer)
    first.close()
    assert seval("box -> sum(box[])")(held) == 15
    second.close()
    assert producer.deleted == 1
