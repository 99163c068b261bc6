"""The record of a model's room for adapters, and carrying an adapter's factors into it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.hadamard import rotate
from npuc.dialects.llm import WeightAttr
from npuc.dialects.step.program import Buffer
from npuc.importers.hf.adapter import cannot_switch
from npuc.importers.switched import Adapter
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.weights import Weight
from npuc.passes.quant.reference import keep, kept_by, kept_in
from npuc.targets.bundle.manifest import Bundle

RANK = "adapter_rank"
"""The name of the manifest's report."""
_ROOMS, _LIST = "rooms", "adapter.rooms"
_NOISE = 1e-6  # of a weight's norm: what float32 loses in rewriting it
_SPARE_PROBES = 4
_USUAL_FULLNESS = 0.5  # of `up`, so that a strength of 2 still fits


@attrs.frozen
class Room:
    """One projection's. Its held tensors are `NAME.down`, `NAME.up` and perhaps `NAME.shift`."""

    name: str
    target: str
    weight: Weight
    """The projection's float weight, as the rewrites left it."""
    bias: Weight | None = None
    """Its bias, if they made that depend on the weight."""

    def tensor(self, role: str) -> str:
        return f"{self.name}.{role}"


def record(module: ModuleOp, added: Sequence[Room]) -> None:
    def fields(room: Room) -> dict[str, object]:
        given = attrs.asdict(room, recurse=False, filter=lambda _, value: value is not None)
        return {k: WeightAttr(v) if isinstance(v, Weight) else v for k, v in given.items()}

    listed = to_attribute([*map(fields, [*rooms_of(module), *added])])
    keep(module, _ROOMS, ModuleOp([], {_LIST: listed}))


def rooms_of(source: ModuleOp | Bundle) -> list[Room]:
    kept = kept_in(source, _ROOMS) if isinstance(source, Bundle) else kept_by(source, _ROOMS)
    return [
        Room(each["name"], each["target"], *(each[k].data for k in ("weight", "bias") if k in each))
        for each in (to_python(kept.attributes[_LIST]) if kept else ())
    ]


def carried(
    adapter: Adapter, rooms: Sequence[Room], types: Mapping[str, Buffer]
) -> dict[str, Array]:
    """The real values of the held tensors that the adapter changes, in as low a rank as will do.

    Each weight is computed with the adapter and without, and the difference is factored again. So
    this knows nothing of the rewrites. `down` always fits its type, but the others may not.
    """
    rank = min(types[room.tensor("up")].shape[0] for room in rooms)
    _check_room(adapter, rooms, rank)
    values: dict[str, Array] = {}

    @functools.cache  # both halves of --mode npu-prefill have the same weights
    def factors(weight: Weight) -> tuple[Array, Array] | None:
        difference = _difference(adapter, weight)
        return difference and _factored(adapter, *difference)

    for room in progress.track(rooms):
        if (found := factors(room.weight)) is not None:
            names = room.tensor("down"), room.tensor("up")
            values.update(zip(names, _shared(*found, *(types[x] for x in names)), strict=True))
        if room.bias and (shift := _difference(adapter, room.bias)):
            values[room.tensor("shift")] = shift[0]
    return values


def peak_of(type_: Buffer) -> float:
    """The largest magnitude that it holds with either sign."""
    if type_.encoding is None:
        return float(np.finfo(type_.dtype).max)
    return type_.encoding.scale * (np.iinfo(type_.dtype).max + type_.encoding.offset)


def _check_room(adapter: Adapter, rooms: Sequence[Room], rank: int) -> None:
    if adapter.rank > rank:
        raise InputError(
            f"{adapter.folder} has rank {adapter.rank}, and the room is for rank {rank}",
            help=f"compile with --adapter-rank {adapter.rank}",
        )
    for target in dict.fromkeys(room.target for room in rooms):
        own = (adapter.here(room.weight) for room in rooms if room.target == target)
        reached = {part for weight in own for part in weight.walk()}
        if left := [adapter.modules[each] for each in adapter.changes if each not in reached]:
            kinds = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in left))
            raise InputError(
                f"{adapter.folder} changes {left[0]}, which has no room for an adapter"
                + (f"; nor have {len(left) - 1} more" if left[1:] else ""),
                help=f"compile with no --adapter-module, or with one for each of {kinds}",
            )


def _difference(adapter: Adapter, weight: Weight) -> tuple[Array, float] | None:
    """What the adapter adds to it, and the size below which that is only rounding."""
    weight = adapter.here(weight)
    if (merged := adapter.within(weight)) == weight:
        return None
    before = weight.read()
    if not np.isfinite(change := merged.read() - before).all():
        remedy = "the file is damaged, or training diverged: use another copy"
        raise InputError(f"{adapter.folder} holds NaN or infinity", help=remedy)
    return change, _NOISE * float(np.linalg.norm(before) + np.linalg.norm(change))


def _factored(adapter: Adapter, change: Array, noise: float) -> tuple[Array, Array] | None:
    """`[inputs, rank]` with columns of length 1, and `[rank, outputs]` with rows of one size."""
    shape = (change.shape[1], adapter.rank + _SPARE_PROBES)
    basis = np.linalg.qr(change @ np.random.default_rng(0).standard_normal(shape, np.float32))[0]
    left, sizes, right = np.linalg.svd(basis.T @ change, full_matrices=False)
    if (rank := int((sizes > noise).sum())) > adapter.rank:
        raise cannot_switch(
            adapter.folder, "a pass rewrote the weights in a way that is not linear"
        )
    if rank == 0:
        return None
    up = (basis @ left[:, :rank] * sizes[:rank]).T
    return rotate(right[:rank].T, 1, rank), rotate(up, 0, rank)


def _shared(down: Array, up: Array, first: Buffer, second: Buffer) -> tuple[Array, Array]:
    """The same product, with the two factors using like shares of their codes."""
    if first.encoding is None:
        return down, up
    gains = np.minimum(1, peak_of(first) / np.abs(down).max(axis=0))
    fullness = np.abs(up).max(axis=1) / gains / peak_of(second)
    gains *= fullness / np.maximum(fullness, np.minimum(np.sqrt(fullness), _USUAL_FULLNESS))
    return down * gains, up / gains[:, None]
