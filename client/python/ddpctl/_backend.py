"""The torch.distributed back end of a job with `world_size`.

It adds in the order of the ranks, so a result does not depend on where they run. What it does not
override does no arithmetic, such as `send`, and goes to Gloo or NCCL.
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ddpctl._backend_links import HostLinks, LibraryLinks

NAME = "ddpctl"
SMALL_BYTES = 1 << 18  # Up to this much for each rank, one round beats two with less traffic.
dist: Any = torch.distributed
c10d: Any = torch._C._distributed_c10d
Links = HostLinks | LibraryLinks
COMBINE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "PRODUCT": Tensor.mul_,
    "MIN": lambda total, part: torch.minimum(total, part, out=total),
    "MAX": lambda total, part: torch.maximum(total, part, out=total),
    "BAND": Tensor.bitwise_and_,
    "BOR": Tensor.bitwise_or_,
    "BXOR": Tensor.bitwise_xor_,
}


def stand_in(_torch: Any) -> None:
    """Makes every group that would be Gloo's or NCCL's one of these."""
    dist.Backend.register_backend(NAME, RankOrderGroup, extended_api=True, devices=["cpu", "cuda"])
    create = dist.distributed_c10d._new_process_group_helper

    @functools.wraps(create)
    def create_ours(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(create).bind(*arguments, **named)
        if call.arguments["backend"] not in ("fake", "mpi"):
            call.arguments |= {"backend": dist.Backend(NAME), "device_id": None}
        return create(*call.args, **call.kwargs)

    dist.distributed_c10d._new_process_group_helper = create_ours
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)


def fold(parts: Sequence[Tensor], out: Tensor, operation: Any) -> None:
    """From the first rank's to the last one's. It may use the first part up."""
    kind = operation.op.name
    is_narrow = out.is_floating_point() and out.element_size() < 4
    if kind == "PREMUL_SUM":
        parts = [each * operation.__getstate__()[1] for each in parts]
    total = parts[0].float() if is_narrow else parts[0]
    for part in parts[1:]:
        COMBINE.get(kind, Tensor.add_)(total, part)
    if kind == "AVG":
        total.div_(len(parts), rounding_mode=None if total.is_floating_point() else "trunc")
    if total is not out:
        out.copy_(total)


class RankOrderGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Any, _library_options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._rank, self._size, self._store = rank, size, options.store
        self._ranks = list(options.global_ranks_in_group) or list(range(size))
        self._peers = [each for each in range(size) if each != rank]
        self._links: dict[str, Links] = {}
        self._begun = 0
        terms = rank, size, options.timeout
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", self._store), *terms)
        kinds = dist.ProcessGroup.BackendType
        self._register_backend(torch.device("cpu"), kinds.GLOO, self._gloo)
        self._set_default_backend(kinds.GLOO)
        # NCCL refuses two ranks on one GPU.
        has_own_gpu = os.environ["DDP_WORKERS"] == os.environ["WORLD_SIZE"]
        self._libraries = {"cpu": self._gloo} if os.environ.get("DDP_TRANSPORT") == "gloo" else {}
        if (
            os.environ["DDP_DEVICE"] != "cpu"
            and has_own_gpu
            and os.environ.get("DDP_TRANSPORT") != "host"
        ):
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), *terms)
            self._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
            self._libraries["cuda"] = nccl

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._begun

    def _start(
        self, call: str, outputs: Sequence[Tensor], task: Callable[[Links, list[Tensor]], None]
    ) -> Any:
        """`task` gets flat tensors that stand for the outputs."""
        self._begun += 1
        device = outputs[0].device
        way = device.type if device.type in self._libraries else "host"
        if way not in self._links:
            self._links[way] = (
                HostLinks(self._store, self._rank, self._ranks)
                if way == "host"
                else LibraryLinks(self._libraries[way], device)
            )
        links = self._links[way]

        def on_flat_tensors() -> None:
            flats = list(map(_flat, outputs))
            task(links, flats)
            for output, flat in zip(outputs, flats, strict=True):
                if not output.is_contiguous():
                    output.data.copy_(flat.view(output.shape))

        return c10d._create_work_from_future(links.run(call, on_flat_tensors, list(outputs)))

    def _reduce_scatter(
        self, links: Links, out: Tensor, parts: Sequence[Tensor], operation: Any
    ) -> None:
        """`parts` are for each rank. Only `out` changes, which may be this rank's part."""
        own, inbox = parts[self._rank], links.room_for(self._size, out)
        links.exchange(*([(peer, each[peer]) for peer in self._peers] for each in (parts, inbox)))
        is_used_up = self._rank == 0 and own is not out
        inbox[self._rank] = inbox[self._rank].copy_(own) if is_used_up else own
        fold(inbox, out, operation)

    def _all_to_all(
        self, links: Links, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        links.exchange(
            *([(peer, each[peer]) for peer in self._peers] for each in (inputs, outputs))
        )
        if outputs[self._rank].data_ptr() != inputs[self._rank].data_ptr():
            outputs[self._rank].copy_(inputs[self._rank])

    def _all_reduce(self, links: Links, flat: Tensor, operation: Any) -> None:
        if flat.nbytes * len(self._peers) <= SMALL_BYTES:
            return self._reduce_scatter(links, flat, [flat] * self._size, operation)
        slices = flat.tensor_split(self._size)
        self._reduce_scatter(links, slices[self._rank], slices, operation)
        return self._all_to_all(links, slices, [slices[self._rank]] * self._size)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        if tensors[0].is_sparse:  # Gloo gathers them, and adds in the order of the ranks too.
            return self._gloo.allreduce(tensors, opts or c10d.AllreduceOptions())
        operation = _operation_of(opts)

        def task(links: Links, flats: list[Tensor]) -> None:
            for flat in flats:
                self._all_reduce(links, flat, operation)

        return self._start(_describe("all_reduce", tensors), tensors, task)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        operation, is_root = _operation_of(opts), opts.rootRank == self._rank
        return self._start(
            _describe("reduce", tensors),
            tensors,
            lambda links, flats: self._all_reduce(
                links, flats[0] if is_root else flats[0].clone(), operation
            ),
        )

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        operation = _operation_of(opts)

        def task(links: Links, flats: list[Tensor]) -> None:
            for flat, parts in zip(flats, inputs, strict=True):
                self._reduce_scatter(links, flat, list(map(_flat, parts)), operation)

        return self._start(_describe("reduce_scatter", inputs[0]), outputs, task)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        parts = [list(_flat(each).tensor_split(self._size)) for each in inputs]
        return self.reduce_scatter(outputs, parts, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        return self._start(
            _describe("all_gather", outputs[0]),
            outputs[0],
            lambda links, flats: self._all_to_all(links, flats, [_flat(inputs[0])] * self._size),
        )

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        def task(links: Links, flats: list[Tensor]) -> None:
            for flat, own in zip(flats, inputs, strict=True):
                self._all_to_all(links, flat.tensor_split(self._size), [_flat(own)] * self._size)

        return self._start(_describe("all_gather", inputs), outputs, task)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        return self._start(
            "all_to_all",
            outputs,
            lambda links, flats: self._all_to_all(links, flats, list(map(_flat, inputs))),
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Any:
        def split(flat: Tensor, rows: list[int]) -> Sequence[Tensor]:
            if not rows:
                return flat.tensor_split(self._size)
            return flat.split_with_sizes([each * len(flat) // (sum(rows) or 1) for each in rows])

        return self._start(
            "all_to_all",
            [output],
            lambda links, flats: self._all_to_all(
                links, split(flats[0], output_rows), split(_flat(input), input_rows)
            ),
        )

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        root = opts.rootRank

        def task(links: Links, flats: list[Tensor]) -> None:
            if root == self._rank:
                links.exchange([(peer, flats[0]) for peer in self._peers], [])
            else:
                links.exchange([], [(root, flats[0])])

        return self._start(_describe(f"broadcast from {root}", tensors), tensors, task)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        root = opts.rootRank

        def task(links: Links, flats: list[Tensor]) -> None:
            if root != self._rank:
                return links.exchange([(root, _flat(inputs[0]))], [])
            flats[root].copy_(_flat(inputs[0]))
            return links.exchange([], [(peer, flats[peer]) for peer in self._peers])

        return self._start(
            _describe(f"gather to {root}", inputs),
            outputs[0] if root == self._rank else inputs,
            task,
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
        root = opts.rootRank

        def task(links: Links, flats: list[Tensor]) -> None:
            if root != self._rank:
                return links.exchange([], [(root, flats[0])])
            flats[0].copy_(_flat(inputs[0][root]))
            return links.exchange([(peer, _flat(inputs[0][peer])) for peer in self._peers], [])

        return self._start(_describe(f"scatter from {root}", outputs), outputs, task)

    def barrier(self, opts: Any = None) -> Any:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        return self._start(
            "barrier",
            [torch.zeros(1)],
            lambda links, flats: self._all_reduce(links, flats[0], _operation_of(None)),
        )

    # PyTorch has renamed some.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _flat(tensor: Tensor) -> Tensor:
    """As the libraries' own calls, what is done to it is hidden from autograd."""
    return tensor.data.contiguous().view(-1)


def _operation_of(options: Any) -> Any:
    return (options or c10d.AllreduceOptions()).reduceOp


def _describe(name: str, tensors: Sequence[Tensor]) -> str:
    return f"{name} of {sum(each.numel() for each in tensors)} {tensors[0].dtype}"
