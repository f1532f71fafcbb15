"""How the tensors of the `world_size` back end travel. Neither way does any arithmetic."""

import os
import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl import _core

dist: Any = torch.distributed
Transfers = list[tuple[int, torch.Tensor]]  # Contiguous tensors, each with its peer.
Future = torch.futures.Future[Any]
FIRST_TAG = 1 << 20  # Above those that scripts choose.


class HostLinks:
    """Shared memory and TCP. Tensors on a GPU go through the host."""

    def __init__(self, store: Any, rank: int, ranks: list[int]) -> None:
        """`ranks` are the group's, as the whole job numbers them."""
        first = int(os.environ["DDP_HOST_FIRST_RANK"])
        host = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
        low, high = rank, rank + 1
        while low > 0 and ranks[low - 1] in host:
            low -= 1
        while high < len(ranks) and ranks[high] in host:
            high += 1
        letters = Counter[tuple[int, int]]()

        def key(sender: int, receiver: int) -> str:
            letters[sender, receiver] += 1
            return f"letter/{sender}/{receiver}/{letters[sender, receiver]}"

        self._group = _core.HostGroup(
            rank,
            len(ranks),
            (low, high),
            os.environ["DDP_ADDRESS"],
            lambda peer, content: store.set(key(rank, peer), content),
            lambda peer: store.get(key(peer, rank)),
        )
        # Within a host, the cores that would copy are those that compute.
        self._thread = ThreadPoolExecutor(1) if high - low < len(ranks) else None
        self._rank, self._calls = rank, torch.zeros(len(ranks), dtype=torch.int64)
        self._call_numbers, self._call_slots = self._calls.numpy(), self._calls.unbind()
        self._inbox = torch.empty(0, dtype=torch.uint8)

    def run(self, call: str, task: Callable[[], None], result: list[torch.Tensor]) -> Future:
        future = Future()

        def whole_task() -> None:
            self._check_same_call(call)
            task()
            future.set_result(result)

        if self._thread is None:
            whole_task()
        elif result and result[0].is_cuda:  # Its copies must wait for the caller's stream.
            self._thread.submit(lambda: None).result()
            whole_task()
        else:
            self._thread.submit(_or_exit, whole_task)
        return future

    def _check_same_call(self, call: str) -> None:
        """A stream of bytes would mix two calls up without a word."""
        self._call_numbers[self._rank] = number = zlib.crc32(call.encode())
        peers = [each for each in enumerate(self._call_slots) if each[0] != self._rank]
        self.exchange([(peer, self._call_slots[self._rank]) for peer, _ in peers], peers)
        for peer in (self._call_numbers != number).nonzero()[0]:
            raise _core.Error(
                f"this rank calls {call}, and the group's rank {peer} calls something else. All "
                "ranks must make the same calls, with tensors of the same size."
            )

    def room_for(self, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        """Flat tensors that last until the next call."""
        if not like.is_cpu:
            return [torch.empty_like(like) for _ in range(count)]
        if len(self._inbox) < count * like.nbytes:
            self._inbox = torch.empty(count * like.nbytes, dtype=torch.uint8)
        return list(self._inbox[: count * like.nbytes].view(like.dtype).view(count, len(like)))

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        landings = [
            (peer, each if each.is_cpu else torch.empty_like(each, device="cpu"))
            for peer, each in receives
        ]
        try:
            self._group.exchange(
                [(peer, to_dlpack(each.cpu())) for peer, each in sends if each.numel()],
                [(peer, to_dlpack(each)) for peer, each in landings if each.numel()],
            )
        except _core.PeerLostError as error:
            raise dist.DistNetworkError(f"torch.distributed: closed by peer ({error})") from None
        for (_, each), (_, landing) in zip(receives, landings, strict=True):
            if landing is not each:
                each.copy_(landing)


class LibraryLinks:
    """NCCL's sends and receives, on a stream of their own. Gloo can stand in."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        # NCCL connects in the first call, which all ranks must make.
        backend.allreduce([torch.zeros(1, device=device)]).wait()

    def run(self, _call: str, task: Callable[[], None], result: list[torch.Tensor]) -> Future:
        future = Future(devices=[self._device] if self._stream else None)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            for each in result:
                each.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            task()
            future.set_result(result)  # Whoever waits for it then waits for this stream.
        return future

    def room_for(self, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        return [torch.empty_like(like) for _ in range(count)]

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        send_and_receive(self._backend, sends, receives, self._stream)


def send_and_receive(backend: Any, sends: Transfers, receives: Transfers, stream: Any) -> None:
    """On NCCL, with its `stream`, or on Gloo. Both ends list their tensors in the same order."""
    transfers = [(backend.send, *each) for each in sends if each[1].numel()]
    transfers += [(backend.recv, *each) for each in receives if each[1].numel()]
    if not transfers:
        return
    tags, works = Counter[tuple[str, int]](), []
    if stream is not None:
        backend._start_coalescing()
    for call, peer, tensor in transfers:
        if stream is not None:  # The allocator must not reuse it too soon.
            tensor.record_stream(stream)
        tags[call.__name__, peer] += 1
        memory = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
        works.append(call([memory], peer, FIRST_TAG + tags[call.__name__, peer]))
    for work in works if stream is None else [backend._end_coalescing()]:
        work.wait()


def _or_exit(task: Callable[[], None]) -> None:
    """PyTorch's Work cannot carry an exception from Python. NCCL's watchdog does the same."""
    try:
        task()
    except Exception:
        traceback.print_exc()
        os._exit(1)
