"""Two gloo ranks on loopback, under torchrun."""

import socket
import sys

import pytest
import rank_script
import torch
from children import python_host, run

import pybridge


def on_two_ranks(case, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, rank_script.__file__]
    env = python_host("direct") | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}
    run([*command, case, folder], env=env, timeout=240)
    return [torch.load(folder / str(rank)) for rank in range(2)]


def test_two_ranks_equal_one_process_on_the_joined_batch(tmp_path):
    first, second = on_two_ranks("agree", tmp_path)
    alone = rank_script.train(rank_script.new_model(0), rank_script.DATA)
    assert len(alone["steps"].unique()) > 1, "the line search had choices to make"
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-9, atol=1e-12)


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
