"""The Python side of `process_cases.jl`. `make` is a Julia function that makes an array."""

import multiprocessing
import os
import threading

import torch

import pybridge


def refusal_of(f):
    try:
        f()
    except RuntimeError as error:
        return str(error)
    return "none"


def on_a_worker_thread(make):
    tensors, outcomes = [make() for _ in range(100)], []

    def work():
        outcomes.append(sum(tensor.sum().item() for tensor in tensors))
        tensors.clear()
        outcomes.append(pybridge.reclaim().freed_bytes >= 0)
        outcomes.extend((make().sum().item(), pybridge.seval("GC.gc()")))

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        pybridge.seval("GC.gc(false)")
    assert outcomes == [100_000, True, 1000, None]


def forked(make, tensors, pipe):
    total = tensors.pop().sum().item()
    pybridge.reclaim()
    pipe.send((total, refusal_of(make), refusal_of(lambda: pybridge.seval("GC.gc()"))))


def spawned(pipe):
    pipe.send(pybridge.seval("GC.gc(); getpid()") == os.getpid())


def answer_of(method, target, *args):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(*args, theirs), daemon=True)
    child.start()
    child.join(200)
    assert child.exitcode == 0
    return ours.recv()


def in_child_processes(make):
    tensors = [make()]
    total, *refusals = answer_of("fork", forked, make, tensors)
    assert total == 3 and all("does not survive a fork" in refusal for refusal in refusals)
    assert tensors[0].tolist() == [1, 1, 1] and pybridge.stats()["lent"] == 1
    assert answer_of("spawn", spawned)

    data = torch.utils.data.TensorDataset(make())
    loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork")
    assert [batch.item() for (batch,) in loader] == [1, 1, 1]
