"""A job's sharding from its start to its end: the mode, checkpoints, and ranks that leave."""

import os
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ddpctl import _core
from ddpctl._files import write_durably
from ddpctl._first_shards import State, share_out, source_of, strip
from ddpctl._initial_weights import InitialWeights
from ddpctl._model_file import model_file
from ddpctl._replica import Replica
from ddpctl._shard_choice import check_shardable, choose_mode, peak_bytes
from ddpctl._shard_files import ShardWriter
from ddpctl._sharded_tensor import Sharded, ShardedWeights
from ddpctl._sharded_update import ShardedUpdate
from ddpctl._shards import MODES, Shards
from ddpctl._snapshot import pack, unpack
from ddpctl._tensors import map_tensors, plain_tensors
from ddpctl._transports import Transports
from ddpctl._warnings import Warnings


@dataclass
class Wishes:
    mode: str | None  # Or "auto".
    init: InitialWeights
    starts_apart: bool  # Whether the first weights are kept out of the job's first state.
    memory_limit: int | None


class Sharding:
    def __init__(
        self,
        replica: Replica,
        session: _core.Session,
        transports: Transports,
        warnings: Warnings,
        wishes: Wishes,
    ) -> None:
        self._replica, self._session, self._transports = replica, session, transports
        self._warnings, self.wishes = warnings, wishes
        self.shards = Shards(replica, session)
        self.weights: ShardedWeights | None = None
        self._update: ShardedUpdate | None = None
        self._first_gradients: dict[int, torch.Tensor] = {}
        self._pending: tuple[ShardWriter, State, int | None] | None = None
        self._is_over_limit = False

    @property
    def mode(self) -> str | None:
        return self.shards.mode

    def enter(self, state: State) -> State:
        """Returns the state to begin from, with all that every rank has."""
        if "handed_over" in state:
            if self.wishes.mode not in ("auto", state["handed_over"]):
                raise _core.Error(
                    f"the job runs with shard={state['handed_over']!r}. Give every worker the same."
                )
            self._set_mode(state["handed_over"])
            for at in self.shards.places if self.mode else ():
                self.shards.drop(at)
            return state
        if not (self.wishes.starts_apart or "shards" in state):
            return state
        first = [state]
        self._session.set_alone(False)
        self._set_mode(self._session.commit(self._agree_on_mode))
        self._session.commit(lambda: self._share_out(first))
        for at in self.shards.places if self.mode else ():
            if self.shards.owners[at] != self.shards.rank:
                self.shards.drop(at)
        strip(self.shards, first[0])
        with plain_tensors():
            gradients = {at: self._replica.parameters[at].grad for at in self.shards.held}
        self._first_gradients = {at: each for at, each in gradients.items() if each is not None}
        return first[0]

    def _agree_on_mode(self) -> str | None:
        if self.wishes.mode != "auto":
            return self.wishes.mode
        ranks = len(self._session.shares(1)[0])
        own = choose_mode(self._replica, ranks, self.wishes.memory_limit)
        choices = self.shards.tell("choosing how to shard", own)
        mode, reason = max(choices, key=lambda each: MODES.index(each[0]))
        if self._session.leads:
            taken = f'"{mode}"' if mode else "no sharding"
            print(f'note: shard="auto" takes {taken}: {reason}.', file=sys.stderr)
        return mode  # type: ignore[no-any-return]

    def _set_mode(self, mode: str | None) -> None:
        check_shardable(self._replica, mode)
        self.shards.mode = self._replica.sharded = mode
        self._session.set_shard(mode or "")
        if mode == "weights":
            self.weights = ShardedWeights(self.shards, self._transports)
        else:
            self._replica.make_whole()
        if mode is not None:
            self._update = ShardedUpdate(self.shards, self._transports)

    def _share_out(self, states: list[State]) -> None:
        """If that checkpoint is damaged, it puts the one before in its place."""
        shards = self.shards
        shards.choose_owners()
        shards.held.clear()
        while lost := share_out(shards, states[0], source_of(shards, states[0], self.wishes.init)):
            step = states[0]["at"]["step"]
            problem = f"no worker has a sound shard with {lost} of the checkpoint of step {step}"
            older = self._session.read_checkpoint_before(step) if shards.rank == 0 else None
            outline, values = (
                self._session.gather("reading an older checkpoint", [], each)[1][0]
                for each in ((older[0].encode(), older[1]) if older else (b"", b""))
            )
            if not outline:
                raise _core.Error(
                    f"{problem}. Resume on workers that see its files, or start afresh in "
                    "another output."
                )
            if shards.rank == 0:
                self._session.print_warning(f"{problem}, which was skipped")
            states[0] = unpack(outline.decode(), values)
        shards.are_settled()

    def load(self, state: State, complete: bool) -> None:
        """After Replica.load. The script may have cleared the gradients on its way here."""
        with plain_tensors():
            for at in self.shards.places if self.weights else ():
                own = self._first_gradients.get(at)
                if own is None and state["gradients"][at] is not None:
                    own = self.shards.mark_gradient(self.shards.placeholder(at), at)
                self._replica.parameters[at].grad = own
        if complete:
            self._first_gradients = {}

    def begin_checkpoint(self, state: State, with_gradients: bool, best_step: int | None) -> None:
        """`state` has no weights. Call `complete_checkpoint` after the next step."""
        writer = self._session.commit(
            lambda: self._start_writer(state["at"]["step"], with_gradients)
        )
        self._pending = writer, unpack(*pack(state)), best_step

    def _start_writer(self, step: int, with_gradients: bool) -> ShardWriter:
        self.shards.settle()
        self.shards.tell("a checkpoint", None)
        if problem := self._session.survey_output():
            raise _core.Error(f"{problem} With shards, every worker must be able to write there.")
        self.shards.before_change()
        return ShardWriter(self.shards, step, with_gradients)

    def complete_checkpoint(self) -> None:
        if self._pending is None:
            return
        (writer, state, best_step), self._pending = self._pending, None

        def attempt() -> Any:
            self.shards.settle()
            return writer.complete()

        index, step = self._session.commit(attempt), state["at"]["step"]
        if not isinstance(index, str):
            self._session.save_checkpoint(
                lambda: (step, *pack(state | {"shards": index})), best_step, True
            )
            return
        writer.discard()
        self._session.note_failed_checkpoint(step, index)

    def see_leavers_off(self) -> bool:
        """After a checkpoint, if the job has an output. Returns whether this rank is to go."""

        def attempt() -> bool:
            self._session.await_checkpoints()
            own = self._session.notice
            notices = self.shards.tell("a planned leave", own)
            leaving = [rank for rank, each in enumerate(notices) if each]
            # Too few may be left to hold it all, and the checkpoint must then have it.
            if len(leaving) == len(notices) or ("save" in notices and self._session.output):
                return self._session.settle_notice() and bool(own)
            if self.mode and leaving:
                self.shards.settle(leaving)
            return bool(own)

        return self._session.commit(attempt)

    def check_memory(self) -> None:
        limit, device = self.wishes.memory_limit, self._replica.device
        if limit is not None and not self._is_over_limit and peak_bytes(device) > limit:
            self._is_over_limit = True
            self._warnings.spread(
                f"a rank has used more than its memory_limit of {_core.format_bytes(limit)}. Lower "
                'micro_batch, add workers, or set shard="weights".'
            )

    def whole_on_first_rank(self, content: Any) -> Any:
        """Within an attempt."""
        if self.weights is None or self._session.is_alone:
            return content
        self.shards.settle()
        weights, wholes = self.weights, dict[object, Any]()

        def whole(tensor: Any) -> Any:
            """Tied weights stay one tensor."""
            key = (tensor.at, tensor.is_gradient) if isinstance(tensor, Sharded) else id(tensor)
            if key not in wholes:
                wholes[key] = weights.on_first_rank(tensor)
            return wholes[key]

        return map_tensors(whole, content)

    def write_model(self) -> None:
        """All ranks call it, and the first one writes."""
        tensors, output = self._replica.tensors(), Path(os.fsdecode(self._session.output))
        fetch: Callable[[Any], Any] = (
            self.weights.on_first_rank if self.weights else lambda each: each
        )

        def attempt() -> None:
            self.shards.settle()
            self._session.gather("writing the model", [], b"")
            if self.shards.rank > 0:
                deque(model_file(tensors, lambda each: (fetch(each), torch.empty(0))[1]), maxlen=0)
            else:
                chunks = model_file(tensors, fetch)
                write_durably(output / "model.safetensors", lambda file: file.writelines(chunks))

        self._session.commit(attempt)

    def end(self) -> None:
        """A rank that has everything gets its plain model and optimizers back."""
        if len(self.shards.held) == len(self.shards.places):
            for each in (self._update, self.weights):
                if each is not None:
                    each.remove()
            self._update = self.weights = self._replica.sharded = None
