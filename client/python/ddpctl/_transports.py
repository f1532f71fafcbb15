"""Chooses how tensors travel, and keeps a Transport for as long as the ranks stay the same."""

import os

import torch

from ddpctl import _core
from ddpctl._torch_transport import TorchTransport
from ddpctl._transport import HostTransport, Transport


def choose_library(device: torch.device) -> str:
    """ "NCCL" or "Gloo", or nothing for the job's own transports."""
    library = "NCCL" if device.type == "cuda" else "Gloo"
    has_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
    wanted = os.environ.get("DDP_TRANSPORT") or ("nccl" if has_nccl else "host")
    if wanted not in ("host", library.lower()):
        raise _core.Error(
            f"DDP_TRANSPORT is {wanted!r}. On {device}, use host or {library.lower()}."
        )
    return "" if wanted == "host" else library


class Transports:
    def __init__(self, session: _core.Session, device: torch.device, library: str) -> None:
        self._session, self._device = session, device
        self._kind = TorchTransport if library else HostTransport
        self._present: Transport | None = None
        self._membership: tuple[int, int] | None = None

    def present(self) -> Transport:
        """Within an attempt of several ranks. All must call it, since it may connect them."""
        if self._present is None or self._membership != self._session.membership:
            if self._present is not None:
                self._present.close()
            self._present = self._kind(self._session, self._device)
            self._membership = self._session.membership
        return self._present

    def close(self) -> None:
        if self._present is not None:
            self._present.close()
            self._present.join()
        self._present = None
