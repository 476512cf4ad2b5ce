"""MPI as a torch.distributed backend, over mpi4py, for the builds of torch that have none.

It covers the collectives of lesson 03, and DDP. Collectives block, so nothing overlaps with computing, and
a GPU's tensors travel through the CPU. A torch that was built with MPI has neither limit.
"""

# torch's stubs list overloads of each method that torch itself never calls on a group.
# mypy: disable-error-code="override,assignment"

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

from hpcai_kit.base.errors import KitError
from hpcai_kit.measure.collectives import Collectives
from hpcai_kit.measure.torch_private import finished_work

NAME = "mpi4py"
_REDUCTIONS = {"SUM": MPI.SUM, "AVG": MPI.SUM, "PRODUCT": MPI.PROD, "MIN": MPI.MIN, "MAX": MPI.MAX}


def _refuse(what: str) -> NoReturn:
    raise KitError(f"MPI through mpi4py has no {what}. Use Gloo or NCCL, or a torch that was built with MPI.")


def _flat(tensor: Tensor) -> Tensor:
    """On the CPU and in one piece. This is the tensor's own memory where it already is so."""
    if tensor.layout != torch.strided:
        _refuse("sparse tensors")
    return tensor.detach().cpu().contiguous().view(-1)


def _raw(flat: Tensor) -> Any:
    return flat.view(torch.uint8).numpy()


@contextmanager
def _filling(tensor: Tensor) -> Iterator[Tensor]:
    flat = _flat(tensor)
    yield flat
    if flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(flat.view(tensor.shape))


@contextmanager
def _filling_each(tensors: list[Tensor]) -> Iterator[Tensor]:
    joined = torch.empty(sum(tensor.numel() for tensor in tensors), dtype=tensors[0].dtype)
    yield joined
    for tensor, part in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([_flat(tensor) for tensor in tensors])


class _Message(dist.Work):
    def __init__(self, request: MPI.Request, tensor: Tensor, flat: Tensor, receiving: bool) -> None:
        super().__init__()
        self._request, self._tensor, self._flat, self._receiving = request, tensor, flat, receiving

    def wait(self, timeout: Any = None) -> bool:
        if Collectives.active:
            Collectives.active.phases.communicating(self._request.Wait)
        else:
            self._request.Wait()
        if self._receiving and self._flat.data_ptr() != self._tensor.data_ptr():
            self._tensor.detach().copy_(self._flat.view(self._tensor.shape))
        return True


class MpiGroup(dist.ProcessGroup):
    """torch calls these methods with lists of tensors, one for each device of a process: always one."""

    def __init__(self, comm: MPI.Intracomm, ranks: list[int]) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg, unused-ignore]
        self._comm, self._ranks = comm, ranks

    def getBackendName(self) -> str:
        return NAME

    def _seen(self, op: str, size: int, peer: int | None = None) -> Any:
        """Tell a Meter, which otherwise sees only the collectives that pass through torch's operators."""
        other = None if peer is None else self._ranks[peer]
        return (
            Collectives.active.blocking(op, size, self.size(), other) if Collectives.active else nullcontext()
        )

    def _reduce(self, flat: Tensor, options: Any, call: Callable[[Any, MPI.Op], None]) -> Tensor:
        name = str(options.reduceOp.op.name) if options else "SUM"
        wide = flat.float() if flat.dtype in (torch.float16, torch.bfloat16) else flat  # MPI has no halves
        call(wide.numpy(), _REDUCTIONS.get(name) or _refuse(f"ReduceOp.{name}"))
        if name == "AVG":
            wide /= self.size()
        return flat if wide is flat else flat.copy_(wide)

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        with self._seen("all_reduce", tensors[0].nbytes), _filling(tensors[0]) as flat:
            self._reduce(flat, options, lambda data, op: self._comm.Allreduce(MPI.IN_PLACE, data, op))
        return finished_work(tensors)

    def reduce(self, tensors: list[Tensor], options: Any) -> dist.Work:
        root = options.rootRank

        def call(data: Any, op: MPI.Op) -> None:
            sent, received = (MPI.IN_PLACE, data) if self.rank() == root else (data, None)
            self._comm.Reduce(sent, received, op, root)

        with self._seen("reduce", tensors[0].nbytes, root), _filling(tensors[0]) as flat:
            self._reduce(flat if self.rank() == root else flat.clone(), options, call)
        return finished_work(tensors)

    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:
        with self._seen("broadcast", tensors[0].nbytes, options.rootRank), _filling(tensors[0]) as flat:
            self._comm.Bcast(_raw(flat), options.rootRank)
        return finished_work(tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], _: Any = None) -> dist.Work:
        with self._seen("all_gather", inputs[0].nbytes * self.size()), _filling_each(outputs[0]) as joined:
            self._comm.Allgather(_raw(_flat(inputs[0])), _raw(joined))
        return finished_work(outputs[0])

    def all_gather_single(self, output: Tensor, input: Tensor, _: Any = None) -> dist.Work:
        with self._seen("all_gather", output.nbytes), _filling(output) as flat:
            self._comm.Allgather(
                _raw(_flat(input).clone()), _raw(flat)
            )  # the input may be part of the output
        return finished_work([output])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> dist.Work:
        root, mine = options.rootRank, _raw(_flat(inputs[0]))
        filling = _filling_each(outputs[0]) if self.rank() == root else nullcontext()
        with self._seen("gather", inputs[0].nbytes * self.size(), root), filling as joined:
            self._comm.Gather(mine, None if joined is None else _raw(joined), root)
        return finished_work(inputs)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> dist.Work:
        root = options.rootRank
        with self._seen("scatter", outputs[0].nbytes * self.size(), root), _filling(outputs[0]) as flat:
            self._comm.Scatter(_raw(_joined(inputs[0])) if self.rank() == root else None, _raw(flat), root)
        return finished_work(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any = None
    ) -> dist.Work:
        return self.reduce_scatter_single(outputs[0], _joined(inputs[0]), options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any = None) -> dist.Work:
        def call(data: Any, op: MPI.Op) -> None:
            self._comm.Reduce_scatter_block(MPI.IN_PLACE, data, op)  # this rank's part lands at the front

        with self._seen("reduce_scatter", input.nbytes):
            reduced = self._reduce(_flat(input).clone(), options, call)
            output.detach().copy_(reduced[: output.numel()].view(output.shape))
        return finished_work([output])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], _: Any = None
    ) -> dist.Work:
        def sizes(tensor: Tensor, rows: list[int]) -> list[int]:
            row = tensor.nbytes // max(1, len(tensor))
            return [row * count for count in rows or [len(tensor) // self.size()] * self.size()]

        with self._seen("all_to_all", max(input.nbytes, output.nbytes)), _filling(output) as flat:
            sent = [_raw(_flat(input)), sizes(input, input_rows)]
            self._comm.Alltoallv(sent, [_raw(flat), sizes(output, output_rows)])
        return finished_work([output])

    # The same three under their names in torch 2.8.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        with self._seen("barrier", 0):
            self._comm.Barrier()
        return finished_work([])

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        with self._seen("send", tensors[0].nbytes, peer):
            flat = _flat(tensors[0])
            return _Message(self._comm.Isend(_raw(flat), peer, tag), tensors[0], flat, receiving=False)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        with self._seen("recv", tensors[0].nbytes, peer):
            flat = _flat(tensors[0])
            return _Message(self._comm.Irecv(_raw(flat), peer, tag), tensors[0], flat, receiving=True)


for _method, _name in {
    "alltoall": "all_to_all of lists",
    "recv_anysource": "receive from any rank",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather_coalesced": "all_gather_coalesced",
    "monitored_barrier": "monitored_barrier",
}.items():
    setattr(MpiGroup, _method, lambda *_, name=_name, **__: _refuse(name))


def _make_group(options: Any, _: Any) -> MpiGroup:
    world = MPI.COMM_WORLD
    ranks = list(options.global_ranks_in_group) or list(range(world.size))
    return MpiGroup(world.Create_group(world.group.Incl(ranks)), ranks)


def register() -> tuple[int, int]:
    """Make the backend known to torch. Gives this process's rank in MPI's world, and that world's size."""
    dist.Backend.register_backend(NAME, _make_group, extended_api=True, devices=["cpu", "cuda"])
    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
