"""Runs a function on real processes, joined by gloo on loopback."""

import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import nibblemoe as nm

multiprocessing.set_forkserver_preload(["pytest", "tests.parallel.prepared"])


def on_ranks(size, function, *arguments):
    """Call `function(rank, size, *arguments)` on each rank. The first exception ends them all, and is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (size, f"file://{folder}/store", function, arguments), size, start_method="forkserver"
        )


def _rank(rank, size, store, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(minutes=5), size, rank)
    function(rank, size, *arguments)
    dist.destroy_process_group()


def forms(rank, size):
    """Each way to split among all ranks, by name: the function, the loaders' `shard`, and the seed of the tokens."""
    experts, inner = nm.parallel.expert_parallel, nm.parallel.tensor_parallel
    found = {
        "own tokens": (experts, ("expert", rank, size), rank),
        "replicated": (lambda layer: experts(layer, replicated=True), ("expert", rank, size), 0),
        "tensor": (inner, ("tensor", rank, size), 0),
    }
    if size == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
        ep, tp = mesh["ep"], mesh["tp"]
        shard = [("expert", ep.get_local_rank(), 2), ("tensor", tp.get_local_rank(), 2)]
        found |= {
            "own tokens, then tensor": (lambda layer: inner(experts(layer, ep), tp), shard, ep.get_local_rank()),
            "tensor, then own tokens": (lambda layer: experts(inner(layer, tp), ep), shard, ep.get_local_rank()),
            "replicated, then tensor": (lambda layer: inner(experts(layer, ep, replicated=True), tp), shard, 0),
            "tensor, then replicated": (lambda layer: experts(inner(layer, tp), ep, replicated=True), shard, 0),
        }
    return found


def held_bytes(module):
    """Counted by storage, so that a view of a whole layer counts as all of it."""
    return sum(buffer.untyped_storage().nbytes() for buffer in module.buffers())
