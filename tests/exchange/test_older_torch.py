"""What older libraries lack, taken away from the installed ones."""

from children import run_warm

from pybridge._hosts.locate import find_julia


def test_a_torch_from_before_dlpack_1_exchanges_both_ways_and_trains():
    code = """
    import torch, pybridge
    torch.Tensor.__dlpack_c_exchange_api__ = None
    export, from_dlpack = torch.Tensor.__dlpack__, torch.from_dlpack

    def old_import(producer):
        capsule = producer.__dlpack__()
        assert '"dltensor"' in repr(capsule)
        return from_dlpack(capsule)

    torch.Tensor.__dlpack__ = lambda self, stream=None: export(self)
    torch.from_dlpack = old_import

    lent = pybridge.seval("global shared = Float32[1 2 3; 4 5 6]")
    lent[2, 0] = 9
    assert pybridge.seval("shared[1, 3]") == 9 and lent.shape == (3, 2)
    assert pybridge.stats()["lent"] == 1
    del lent
    assert pybridge.stats()["lent"] == 0

    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    rule = pybridge.seval('(x, dx, state) -> x .-= get!(() -> 2dx, state, "twice")')
    pybridge.JuliaOptimizer([weight], rule).step()
    assert weight.tolist() == [-1, -1] and not any(pybridge.stats().values())
    """
    run_warm(code, env={"PYBRIDGE_GOVERNOR": "off"})


def test_missing_private_names_and_set_ups_packages_change_no_result():
    code = """
    import ctypes, sys, torch
    sys.modules.update(platformdirs=None, juliapkg=None, filelock=None)
    del torch._C._swap_tensor_impl, torch._C._data_address
    import pybridge, pytest
    from pybridge import _torch_private as private
    assert private.swap_contents is None and private.address is None
    vars(private).update(dict.fromkeys(private.OPTIONAL))

    model = torch.nn.Linear(1, 1, bias=False)
    alias = model.weight.data
    model.register_buffer("queue", torch.zeros(2**17))
    objective = pybridge.Objective(model, lambda m, i: (m.weight * m.queue.add_(2)[0])[i])
    objective(0)
    assert objective.gradient.item() == 2
    graph = model.weight.square().sum()
    pybridge.seval("weight -> (weight[1] = 5; nothing)")(model.weight)
    assert alias.item() == 5
    with pytest.raises(RuntimeError, match="inplace"):
        graph.backward()
    del alias, graph
    with pytest.raises(IndexError):
        objective(1)
    assert model.queue.max().item() == 2
    assert pybridge.report().devices[0].in_use >= 2**19
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.zeros(2**18)))
    assert pybridge.report().holders[0].name == "a reference from outside Python"
    pybridge.release(model)
    with pytest.raises(RuntimeError, match="emptied"):
        model.weight.sum()
    """
    # Without platformdirs, the child cannot read which Julia `pybridge setup` chose.
    run_warm(code, env={"PYBRIDGE_JULIA": find_julia().executable})
