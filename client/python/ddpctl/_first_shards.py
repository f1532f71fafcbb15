"""Gives each rank its shards as a job begins or resumes, whatever sharding they were saved in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddpctl import _core
from ddpctl._initial_weights import InitialWeights
from ddpctl._shard_files import folder_of, read_part, unpack_part
from ddpctl._shards import Part, Shards
from ddpctl._snapshot import to_bytes

State = dict[str, Any]


@dataclass
class Source:
    places: set[int]  # Of the parameters that this rank can read.
    read: Callable[[int], Part | None]  # Gives nothing for a damaged one.


def source_of(shards: Shards, state: State, init: InitialWeights) -> Source:
    replica = shards.replica
    if "shards" in state:
        folder = folder_of(shards.session, state["at"]["step"])
        entries = [state["shards"][replica.names[at]] for at in shards.places]

        def from_file(at: int) -> Part | None:
            return (
                None
                if (content := read_part(folder, entries[at])) is None
                else unpack_part(content)
            )

        return Source(
            {at for at, each in enumerate(entries) if (folder / each[0]).exists()}, from_file
        )
    if state["at"]["step"] > 0:
        return Source(set(shards.places), lambda at: _part_in(shards, state, at))

    own = {at: shards.part(at) for at in shards.places if shards.rank == 0}
    stored = {at for at in shards.places if init.has(replica.parameters[at])}

    def at_first(at: int) -> Part:
        part = own.get(at) or {"gradient": None, "states": states[at]}
        return part | {"value": init.read(replica.parameters[at])} if at in stored else part

    states = {at: shards.part(at)["states"] for at in stored}
    return Source(stored | own.keys(), at_first)


def share_out(shards: Shards, state: State, source: Source) -> str:
    """Within an attempt. What every rank needs goes into `state`, and the rest to its owner.
    Returns the name of a parameter that no rank can read, if there is one."""
    names, left = shards.replica.names, set(shards.places)
    while left:
        readable = list(map(set, shards.tell("reading the shards", sorted(source.places))))
        damaged = []
        for at in sorted(left):
            readers = [rank for rank, theirs in enumerate(readable) if at in theirs]
            if not readers:
                return names[at]
            takers = [shards.owners[at]] if shards.mode == "weights" else range(shards.ranks)
            served = [rank for rank in takers if rank not in readers]
            part = None
            if shards.rank in served:
                part = unpack_part(content) if (content := shards.receive(readers[0])) else None
            elif shards.rank in takers or (served and shards.rank == readers[0]):
                if (part := source.read(at)) is None:
                    source.places.remove(at)
                    damaged.append(at)
                for rank in served if shards.rank == readers[0] else ():
                    shards.send(rank, b"" if part is None else to_bytes(part, names[at]))
            if part is not None and shards.rank in takers:
                _take(shards, state, at, part)
        left = set().union(*shards.tell("reading the shards", damaged))
    return ""


def strip(shards: Shards, state: State) -> None:
    """Takes out of a whole state what only its owner keeps."""
    for at in shards.places if shards.mode else ():
        for states, key in _entries(state, at):
            states.pop(key, None)
        if shards.mode == "weights":
            for name in shards.replica.aliases[at]:
                state["model"].pop(name, None)
            state["gradients"][at] = state["gradients"][at] is not None or None


def _take(shards: Shards, state: State, at: int, part: Part) -> None:
    if shards.mode != "weights":
        # A resumed script may change its model on the way to its place, so that needs a copy.
        value = shards.replica.parameters[at].detach()
        value = value.copy_(part["value"]) if state["at"]["step"] == 0 else part["value"].clone()
        state["model"] |= dict.fromkeys(shards.replica.aliases[at], value)
        state["gradients"][at] = part["gradient"]
    if shards.mode is None:
        for (states, key), own in zip(_entries(state, at), part["states"], strict=True):
            states |= {key: own} if own else {}
    elif shards.owners[at] == shards.rank:
        shards.install(at, part)


def _part_in(shards: Shards, state: State, at: int) -> Part:
    if "groups" not in state:  # An older checkpoint, whose groups are as the script first had them.
        state["groups"] = shards.replica.groups()
    if isinstance(state["gradients"][at], tuple):
        raise _core.Error(f"{shards.replica.names[at]} has a sparse gradient. Resume it unsharded.")
    return {
        "value": state["model"][shards.replica.aliases[at][0]],
        "gradient": state["gradients"][at],
        "states": [states.get(key, {}) for states, key in _entries(state, at)],
    }


def _entries(state: State, at: int) -> list[tuple[dict[Any, Any], int | None]]:
    """For each optimizer's state_dict, the states and that parameter's key among them."""
    entries = []
    for groups, saved in zip(state["groups"], state["optimizers"], strict=True):
        places = [each for group in groups for each in group]
        entries.append((saved["state"], places.index(at) if at in places else None))
    return entries
