"""Two ranks on loopback, under torchrun."""

import copy
import socket
import sys

import pytest
import rank_script
import sharded_script
import torch
from children import python_host, run

import pybridge


def on_two_ranks(case, folder, script=rank_script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script.__file__]
    env = python_host("direct") | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}
    run([*command, case, folder], env=env, timeout=240)
    return [torch.load(folder / str(rank)) for rank in range(2)]


def test_two_ranks_equal_one_process_on_the_joined_batch(tmp_path):
    first, second = on_two_ranks("agree", tmp_path)
    alone = rank_script.train(rank_script.new_model(0), rank_script.DATA)
    assert len(alone["steps"].unique()) > 1, "the line search had choices to make"
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-9, atol=1e-12)


@pytest.mark.no_julia
def test_hessians_average_over_ranks_and_jacobians_stack(tmp_path):
    first, second = on_two_ranks("curvature", tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, rank_script.curvature(), rtol=1e-10, atol=1e-12)


def test_a_sharded_model_trains_and_resumes_on_another_number_of_ranks(tmp_path):
    first, second = on_two_ranks("train", tmp_path, sharded_script)
    model, optimizer = sharded_script.new_run()
    sharded_script.steps(model, optimizer, 3)
    at_three = copy.deepcopy(model.state_dict())
    sharded_script.steps(model, optimizer, 3)
    resumed = sharded_script.resume(*sharded_script.new_run(seed=1), tmp_path)
    for weights in (first["on"], first["resumed"], first["from_plain"], second["on"], resumed):
        torch.testing.assert_close(weights, model.state_dict())
    torch.testing.assert_close(first["in_backward"], at_three)
    assert first["state_lengths"] == [3, 3, 1, 1] and second["state_lengths"] == [2, 2, 0, 0]
    for errors in (first["errors"], second["errors"]):
        assert ["sharded over ranks" in error for error in errors] == [True] * 5 + [False]
        assert "DistributedDataParallel" in errors[-1]
    for name in ("few_bits", "together"):
        torch.testing.assert_close(first[name]["resumed"], first[name]["on"], rtol=0, atol=0)
    model, optimizer = sharded_script.new_run(rule=sharded_script.TOGETHER, together=True)
    torch.testing.assert_close(first["together"]["on"], sharded_script.steps(model, optimizer, 6))
    assert_few_bits_go_on_unsharded(first["few_bits"])


def assert_few_bits_go_on_unsharded(sharded):
    weights, saved = sharded["checkpoint"]
    kinds = [(x["v"].dtype, x["pybridge:low"].dtype) for x in saved["state"].values()]
    assert kinds == [(torch.int8, torch.int8), (torch.float32, torch.int8)] * 2
    for checkpoint, count in ((saved, 3), (None, 6)):
        model, optimizer = sharded_script.new_run(**sharded_script.FEW_BITS)
        if checkpoint:
            model.load_state_dict(weights)
            optimizer.load_state_dict(checkpoint)
        found = sharded_script.steps(model, optimizer, count)
        torch.testing.assert_close(found, sharded["on"], rtol=0, atol=0.01)


def joined_loss():
    return pytest.approx(rank_script.loss(rank_script.new_model(0), rank_script.DATA).item())


@pytest.mark.slow
@pytest.mark.no_julia
@pytest.mark.simulated
def test_the_host_has_a_back_end_beside_an_accelerators(tmp_path):
    assert on_two_ranks("beside_a_device", tmp_path) == [(joined_loss(), "cpu:gloo,sim:gloo")] * 2


@pytest.mark.gpu
@pytest.mark.no_julia
def test_each_rank_takes_its_models_device_unless_the_script_chose_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    losses = [joined_loss()] * 3
    assert on_two_ranks("on_gpus", tmp_path) == [(losses, 0, 1), (losses, 1, 1)]


@pytest.mark.slow
def test_a_failure_on_one_rank_is_an_error_on_the_other(tmp_path):
    first, second = on_two_ranks("fail", tmp_path)
    assert "differs from rank 0's in 0.bias" in first[0] and first[0] == second[0]
    assert "rank 1 could not" in first[1] and "no parameter that requires" in second[1]
    assert "failed on rank 1" in first[2] and second[2] == "no good"
    assert "another rank has exited" in first[3]


@pytest.mark.parametrize(("given", "cause"), [(True, "torchrun"), ("gloo", "process group")])
def test_asking_for_ranks_that_are_not_there(given, cause):
    with pytest.raises((RuntimeError, TypeError), match=cause):
        pybridge.Objective(rank_script.new_model(0), rank_script.loss, distributed=given)
