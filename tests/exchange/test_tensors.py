"""Tensors as arguments and results. The Julia suite covers `borrow` and `lend` themselves."""

import pickle

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pybridge import JuliaError, seval

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
]
seeded = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@st.composite
def strided_tensors(draw):
    """Any shape, strides, offset and dtype, overlapping and empty ones included."""
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    strides = [draw(st.integers(0, 9)) for _ in shape]
    offset = draw(st.integers(0, 7))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from(DTYPES))
    base = torch.randint(2 if dtype is torch.bool else 100, (128,), generator=generator).to(dtype)
    return (base * (1 - 2j) if dtype.is_complex else base).as_strided(shape, strides, offset)


@pytest.fixture(scope="module")
def inspect():
    return seval("""
    function (h)
        @nospecialize
        return size(h), Any[h[i] for i in 1:length(h)], h
    end
    """)


@seeded
@given(tensor=strided_tensors())
def test_any_tensor_arrives_exactly_and_returns_uncopied(inspect, tensor):
    size, elements, back = inspect(tensor)
    assert size == tuple(reversed(tensor.shape))
    assert elements == tensor.reshape(-1).tolist()
    assert (back.dtype, back.shape, back.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())
    assert tensor.numel() == 0 or back.data_ptr() == tensor.data_ptr()


@seeded
@given(tensor=strided_tensors(), flip=st.booleans())
def test_any_numpy_array_arrives_exactly(inspect, tensor, flip):
    array = numpy.flip(tensor.numpy()) if flip and tensor.ndim else tensor.numpy()
    size, elements, back = inspect(array)
    assert size == tuple(reversed(array.shape))
    assert elements == array.reshape(-1).tolist()
    assert back.tolist() == array.tolist()


@pytest.fixture(scope="module")
def to_numpy():
    return seval("h -> lend(h; to = :numpy)")


@seeded
@given(tensor=strided_tensors())
def test_numpys_consumer_accepts_our_export(to_numpy, tensor):
    array = to_numpy(tensor)
    numpy.testing.assert_array_equal(array, tensor.numpy(), strict=True)
    assert array.flags.writeable
    assert array.size == 0 or array.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize(
    "make", [torch.tensor, lambda v: torch.nn.Parameter(torch.tensor(v)), numpy.array]
)
def test_one_function_takes_a_tensor_a_parameter_and_an_array(make):
    x = make([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    assert seval("h -> (h[3, 1] *= 10; (size(h), sum(h)))")(x) == ((3, 2), 48)
    assert x.tolist() == [[1, 2, 30], [4, 5, 6]]


def test_tensors_inside_containers_are_borrowed():
    batch = {"x": [torch.zeros(2)]}
    seval('batch -> (batch["x"][1] .= 1; nothing)')(batch)
    assert batch["x"][0].tolist() == [1, 1]


def test_a_julia_array_comes_back_uncopied():
    tensor = seval("shared_matrix = [1 2 3; 4 5 6]")
    assert tensor.tolist() == [[1, 4], [2, 5], [3, 6]]
    tensor[2, 0] = 30
    assert seval("shared_matrix[1, 3]") == 30


@pytest.mark.parametrize(
    ("code", "values"),
    [("1:3", [1, 2, 3]), ("trues(2)", [True, True]), ("view([1, 2], 2:-1:1)", [2, 1])],
)
def test_an_array_with_no_memory_to_share_comes_back_as_a_copy(code, values):
    tensor = seval(code)
    assert isinstance(tensor, torch.Tensor)
    assert tensor.tolist() == values


def test_pickling_a_lent_tensor_copies_it():
    lent = seval("[1.0, 2.0]")
    copied = pickle.loads(pickle.dumps(lent))
    lent.zero_()
    assert copied.tolist() == [1, 2]


def test_a_vmapped_tensor_is_refused():
    with pytest.raises(JuliaError, match="no memory of its own"):
        torch.vmap(seval("sum"))(torch.ones(2, 2))


def test_a_device_tensor_arrives_as_an_array_on_its_device(accelerator):
    assert seval("sum")(torch.ones(2, device=accelerator)) == 2
    assert seval("x -> x .+ 1")(torch.ones(2, device=accelerator)).device.type == accelerator
