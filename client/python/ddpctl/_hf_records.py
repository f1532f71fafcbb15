"""TRL's trainers collect metrics inside `compute_loss`, which each rank runs on only its share."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TOKENS = "_total_train_tokens"


@contextmanager
def recording_metrics(trainer: Any) -> Iterator[dict[str, Any]]:
    """Fills the dictionary with what the trainer would have collected meanwhile."""
    record: dict[str, Any] = {}
    fresh = {"_metrics": {"train": defaultdict(list), "eval": defaultdict(list)}, TOKENS: 0}
    is_trls = any(each.__module__.startswith("trl.") for each in type(trainer).__mro__)
    kept = {name: getattr(trainer, name) for name in fresh if is_trls and hasattr(trainer, name)}
    vars(trainer).update({name: fresh[name] for name in kept})
    try:
        yield record
    finally:
        record |= {name: getattr(trainer, name) for name in kept}
        vars(trainer).update(kept)


def replay_metrics(trainer: Any, record: dict[str, Any]) -> None:
    if TOKENS in record:
        vars(trainer)[TOKENS] += record[TOKENS]
    for mode, metrics in record.get("_metrics", {}).items():
        for name, values in metrics.items():
            trainer._metrics[mode][name] += values
        if "num_tokens" in metrics and TOKENS in record:
            trainer._metrics[mode]["num_tokens"] = [getattr(trainer, TOKENS)]
