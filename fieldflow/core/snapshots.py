"""The changing state of a job, as a tree of arrays and JSON values.

An object's `saved` maps the names that checkpoints use to its changing attributes. Those names are
part of the format, and the attributes are not. `sharded` lists the names that hold this rank's
share of the chains. An object's `restored` method, if it has one, is called after all are set.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.ranks import Ranks
from fieldflow.core.runtime import stream_seed


def names(*alike: str, **attributes: str) -> dict[str, str]:
    """For `saved`: names that are those of their attributes, then NAME="path.to.attribute"."""
    return {name: name for name in alike} | attributes


def snapshot(value: Any) -> Any:
    if hasattr(value, "saved"):
        return {name: snapshot(attrgetter(path)(value)) for name, path in value.saved.items()}
    if isinstance(value, nn.Module):
        return {name: snapshot(tensor) for name, tensor in value.state_dict().items()}
    if isinstance(value, torch.Generator):
        return snapshot(value.get_state())
    if isinstance(value, Tensor):
        # A copy keeps the order of the axes in memory, on which the rounding of sums depends.
        return value.detach().to("cpu", copy=True).numpy()
    if isinstance(value, tuple):
        return [snapshot(field) for field in value]
    return value


def restore(
    value: Any, trees: Sequence[Any], ranks: Ranks, device: torch.device, sharded: bool = False
) -> Any:
    """The value in the state that `trees` hold, one for each rank that saved it.

    With another number of ranks, the chains are shared out again and get new random streams.
    """
    same_ranks = len(trees) == ranks.size
    own = trees[ranks.rank if same_ranks else 0]

    def part(field: Any, key: str | int, sharded: bool) -> Any:
        return restore(field, [tree[key] for tree in trees], ranks, device, sharded)

    if hasattr(value, "saved"):
        shards = getattr(value, "sharded", ())
        for name, path in value.saved.items():
            if name in own:  # an earlier release may not have had it
                value = _with(value, path, part(attrgetter(path)(value), name, name in shards))
        if hasattr(value, "restored"):
            value.restored()
        return value
    if isinstance(value, nn.Module):
        value.load_state_dict({name: torch.from_numpy(array) for name, array in own.items()})
        return value
    if isinstance(value, torch.Generator):
        if same_ranks and own.shape == value.get_state().shape:  # a GPU's state is shorter
            return value.set_state(torch.from_numpy(own))
        return value.manual_seed(stream_seed(zlib.crc32(own), f"rank {ranks.rank}"))
    if isinstance(value, tuple):
        return type(value)(*(part(field, index, sharded) for index, field in enumerate(value)))
    if not isinstance(own, np.ndarray):
        return own
    if sharded and not same_ranks:
        whole = torch.from_numpy(np.concatenate(trees))
        if len(whole) % ranks.size:
            raise InputError(
                f"the run's {len(whole)} chains cannot be shared equally among {ranks.size} "
                f"ranks. Resume with a number that divides them, such as {len(trees)}"
            )
        return ranks.share(whole).to(device, copy=True)
    return torch.from_numpy(own).to(device, copy=True)


def _with(holder: Any, path: str, value: Any) -> Any:
    """The holder with that attribute set. A dataclass may be frozen, and so is copied."""
    name, _, rest = path.partition(".")
    value = _with(getattr(holder, name), rest, value) if rest else value
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        return dataclasses.replace(holder, **{name: value})
    setattr(holder, name, value)
    return holder
