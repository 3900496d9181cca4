"""DTensors and FSDP2, on two gloo processes. Run as a script, this file is one of them."""

import copy
import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_patch_recognition import Attention, inputs
from torch import nn
from torch.testing import assert_close

from ropekit import QKNorm, Rope, Store, patch, rotate

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed with gloo", allow_module_level=True)

from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

ACROSS = QKNorm(None, None, across_heads=True)
RANKS = 2
ROPE = Rope(8)
BATCH, SEQUENCE, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
CHECKS = {}


def check(*cases):
    """Has both ranks call a function with their mesh, once for each case."""

    def register(function):
        for case in cases or [()]:
            CHECKS[" ".join([function.__name__, *map(str, case)])] = lambda mesh, case=case: function(mesh, *case)

    return register


def spread(tensor, mesh, *placements):
    """A new leaf. Both ranks have the same seed, so nothing needs to be sent."""
    sharded = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return sharded.requires_grad_(tensor.requires_grad)


def gathered(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_as_whole(mesh, function, tensors, placements, sharded_function=None):
    """Outputs keep every bit and their placements, nothing is sent for them, and each gradient is the whole one."""
    placements = [x if x is None or isinstance(x, tuple) else (x,) for x in placements]
    sharded = [x if place is None else spread(x, mesh, *place) for x, place in zip(tensors, placements, strict=True)]
    copies = [x.detach().requires_grad_(x.requires_grad) for x in sharded]  # The mode leaves hooks on them.
    with CommDebugMode() as sent:
        function(*copies)
    assert sent.get_total_counts() == 0
    outputs, expected = (sharded_function or function)(*sharded), function(*tensors)
    assert [out.placements for out in outputs] == placements[:2]
    assert_close(gathered(outputs), expected, rtol=0, atol=0)

    grads = [torch.randn_like(out) for out in expected]
    ours = torch.autograd.grad(gathered(outputs), [x for x in sharded if x.requires_grad], grads)
    assert_close(gathered(ours), torch.autograd.grad(expected, [x for x in tensors if x.requires_grad], grads))


def normed(q, k, positions, q_weight, k_weight):
    return ROPE(q, k, positions, norm=QKNorm(q_weight, k_weight))


def normed_inputs(length=6, per_head=False):
    weights = leaves((4, 8), (2, 8)) if per_head else leaves(8, 8)
    return [*leaves((2, length, 4, 8), (2, length, 2, 8)), torch.randperm(2 * length).view(2, length), *weights]


@check(
    (BATCH, BATCH, BATCH, WHOLE),
    (BATCH, BATCH, WHOLE, None),
    (SEQUENCE, SEQUENCE, SEQUENCE, WHOLE),
    (SEQUENCE, SEQUENCE, WHOLE, WHOLE),
    (HEADS, HEADS, WHOLE, WHOLE),
    (HEADS, HEADS, WHOLE, None),
    (HEADS, WHOLE, WHOLE, WHOLE),
    (WHOLE, WHOLE, WHOLE, WHOLE),
)
def norm_and_rope(mesh, q, k, positions, weights):
    assert_same_as_whole(mesh, normed, normed_inputs(), [q, k, positions, weights, weights])


@check((5,), (1,))
def uneven_and_empty_shards(mesh, length):
    assert_same_as_whole(mesh, normed, normed_inputs(length), [SEQUENCE] * 3 + [WHOLE] * 2)


@check((Shard(0),), (WHOLE,), (None,))
def weights_for_each_head(mesh, weights):
    assert_same_as_whole(mesh, normed, normed_inputs(per_head=True), [HEADS, HEADS, WHOLE, weights, weights])


@check()
def a_mesh_of_two_axes(_):
    for shape in ((1, RANKS), (RANKS, 1)):
        placements = [(SEQUENCE, HEADS)] * 2 + [(SEQUENCE, WHOLE)] + [(WHOLE, WHOLE)] * 2
        assert_same_as_whole(init_device_mesh("cpu", shape), normed, normed_inputs(), placements)


@check((Shard(0), WHOLE), (Shard(1), WHOLE), (Shard(2), Shard(1)), (Shard(2), WHOLE))
def learned_angles_with_heads_first(mesh, heads, angles):
    tensors = leaves((2, 4, 6, 8), (2, 2, 6, 8), (1, 6, 8), (1, 6, 8))
    assert_same_as_whole(mesh, lambda *x: rotate(*x, head_axis=1), tensors, [heads, heads, angles, angles])


@check((WHOLE,), (None,))
def a_learned_table_with_axes(mesh, table):
    tensors = [*leaves((2, 6, 4, 8), (2, 6, 2, 8), (9, 4), (9, 4)), torch.randint(9, (2, 2, 6))]
    placements = [SEQUENCE, SEQUENCE, table, table, Shard(2)]
    assert_same_as_whole(mesh, lambda *x: rotate(*x, axes=(0, 1, 1, 0)), tensors, placements)


@check()
def compiled(mesh):
    function = torch.compile(normed, fullgraph=True, backend="aot_eager")
    assert_same_as_whole(mesh, normed, normed_inputs(), [HEADS] * 2 + [WHOLE] * 3, function)


@check()
def in_place_with_a_store(mesh):
    def serve(q, k, v, k_cache, v_cache, positions, slots):
        store = Store(k_cache=k_cache, v=v, v_cache=v_cache, slots=slots)
        assert ROPE(q, k, positions, inplace=True, store=store)[0] is q

    tensors = [torch.randn(shape) for shape in ((3, 4, 8), (3, 2, 8), (3, 2, 8), (7, 2, 8), (7, 2, 8))]
    indices = [torch.tensor([4, 0, 9]), torch.tensor([6, -1, 2])]
    sharded = [spread(x, mesh, Shard(1)) for x in tensors]
    versions = [x._version for x in sharded]
    serve(*sharded, *[spread(x, mesh, WHOLE) for x in indices])
    serve(*tensors, *indices)
    assert [x._version > old for x, old in zip(sharded, versions, strict=True)] == [True, True, False, True, True]
    assert_close(gathered(sharded), tensors, rtol=0, atol=0)


@check((Shard(1),), (Shard(2),))
def tables_like_q_with_a_layer_norm(mesh, placement):
    def function(q, k, cos, sin, bias):
        return rotate(q, k, cos, sin, norm=QKNorm(None, None, k_bias=bias, subtract_mean=True))

    tensors = leaves((2, 6, 4, 8), (2, 6, 4, 8), (1, 6, 4, 4), (1, 6, 4, 4), (8,))
    assert_same_as_whole(mesh, function, tensors, [*[placement] * 4, WHOLE])


@check()
def a_norm_across_heads_with_sharded_tokens(mesh):
    def function(q, k, positions, weight):
        return ROPE(q, k, positions, norm=QKNorm(weight, None, across_heads=True))

    q, k, weight = leaves((2, 6, 4, 8), (2, 6, 2, 8), (32,))
    assert_same_as_whole(mesh, function, [q, k, torch.arange(6), weight], [SEQUENCE, SEQUENCE, Shard(0), WHOLE])


@check()
def shift_and_cos_sin(mesh):
    keys, positions = torch.randn(2, 6, 4, 8), torch.arange(5)
    sharded = spread(keys, mesh, SEQUENCE)
    for each in (sharded, keys):
        ROPE.shift(each, 9)
    torch.testing.assert_close(sharded.full_tensor(), keys)
    torch.testing.assert_close(gathered(ROPE.cos_sin(spread(positions, mesh, Shard(0)))), list(ROPE.cos_sin(positions)))


@check()
def what_would_be_wrong_or_need_communication_raises(mesh):
    x, positions = torch.randn(2, 6, 4, 8), torch.arange(12).view(2, 6)
    q, whole = spread(x, mesh, SEQUENCE), spread(positions, mesh, WHOLE)
    partial = DTensor.from_local(x, mesh, [Partial()])
    store = Store(k_cache=spread(torch.zeros(12, 4, 8), mesh, WHOLE), slots=whole)
    elsewhere = spread(positions, init_device_mesh("cpu", (1, RANKS)), WHOLE, WHOLE)
    for error, message, call in [
        (TypeError, "positions is a plain tensor", lambda: ROPE(q, None, positions)),
        (TypeError, "q is a plain tensor", lambda: ROPE(x, None, whole)),
        (TypeError, "k is a plain tensor", lambda: ROPE(q, x, whole)),
        (TypeError, "cos is a plain tensor", lambda: rotate(q, None, x[0, :, 0], x[0, :, 1])),
        (ValueError, "q has placements", lambda: ROPE(spread(x, mesh, Shard(3)), None, whole)),
        (ValueError, "k has placements", lambda: ROPE(q, partial, whole)),
        (ValueError, "positions has placements", lambda: ROPE(q, None, spread(positions, mesh, BATCH))),
        (ValueError, "positions has token axes", lambda: ROPE(q, None, whole[:, :3])),
        (ValueError, "expected the same mesh", lambda: ROPE(q, None, elsewhere)),
        (ValueError, "store takes sharding over heads only", lambda: ROPE(q, q, whole, store=store)),
        (ValueError, "across_heads needs all", lambda: ROPE(spread(x, mesh, Shard(2)), None, whole, norm=ACROSS)),
        (TypeError, "shift takes no DTensor", lambda: ROPE.shift(store.k_cache, 1, slots=whole)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not store.k_cache.to_local().any()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(6, 32), nn.Linear(6, 32), nn.Linear(32, 6)
        self.q_weight, self.k_weight = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.rope = Rope(8)

    def forward(self, x, positions):
        q, k = self.q(x).unflatten(-1, (4, 8)), self.k(x).unflatten(-1, (4, 8))
        q, k = self.rope(q, k, positions, norm=QKNorm(self.q_weight, self.k_weight))
        return self.out((q * k).flatten(-2))


def assert_same_gradients(model, whole):
    assert_close(gathered([x.grad for x in model.parameters()]), [x.grad for x in whole.parameters()])


@check()
def a_tensor_parallel_model(mesh):
    whole, x, positions = Block(), torch.randn(2, 5, 6), torch.arange(5)
    columns = ColwiseParallel(use_local_output=False)
    model = parallelize_module(copy.deepcopy(whole), mesh, {"q": columns, "k": columns, "out": RowwiseParallel()})
    model(x, spread(positions, mesh, WHOLE)).square().mean().backward()
    whole(x, positions).square().mean().backward()
    assert_same_gradients(model, whole)


@check()
def fsdp2_built_on_the_meta_device(mesh):
    whole, x, positions = Block(), torch.randn(RANKS, 5, 6), torch.arange(5)
    with torch.device("meta"):
        model = Block()
    fully_shard(model, mesh=mesh).to_empty(device="cpu")
    model.load_state_dict({name: spread(value, mesh, Shard(0)) for name, value in whole.state_dict().items()})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, whole)]
    for _ in range(2):
        model(x[dist.get_rank()], positions).square().mean().backward()
        whole(x, positions).square().mean().backward()
        assert_same_gradients(model, whole)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@check()
def fsdp2_around_a_patched_module(mesh):
    whole, given = Attention(), inputs()
    model = copy.deepcopy(whole)
    assert patch(model).fused == [""]
    fully_shard(model, mesh=mesh)
    for each in (model, whole):
        sum(out.sin().mean() for out in each(*given)).backward()
    assert_same_gradients(model, whole)


def run_checks(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=120))
    mesh, failures = init_device_mesh("cpu", (RANKS,)), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, each check's traceback. Starting the ranks takes longer than the checks, so they start once."""
    folder = tmp_path_factory.mktemp("ranks")
    # Sharding is the same on every backend, and this one has nothing to compile.
    environment = {**os.environ, "ROPEKIT_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [subprocess.Popen([sys.executable, __file__, str(i), folder], env=environment) for i in range(RANKS)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, failures):
    for of_rank in failures:
        if of_rank[name]:
            pytest.fail(of_rank[name], pytrace=False)


if __name__ == "__main__":
    run_checks(int(sys.argv[1]), Path(sys.argv[2]))
