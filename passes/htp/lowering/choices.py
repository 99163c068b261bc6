"""The ways in which the same arithmetic can be written for the NPU."""

from dataclasses import dataclass
from typing import Literal

FEW_ROWS = 32
"""Graphs of up to this many rows wait for their weights rather than for arithmetic."""


@dataclass(frozen=True)
class Choices:
    """The defaults suit graphs of many rows. docs/guides/npu-speed.md gives the gains."""

    attention: Literal["head", "group", "batched"] = "head"
    """One product for each query head, for each KV head's group of them, or for all at once."""
    keys: Literal["concat", "apart"] = "concat"
    """Join the new keys to the cached ones, or score each apart and join the scores."""
    mask: Literal["select", "add"] = "select"
    """The backend fuses a selecting mask into its softmax. An added one is an op of its own."""
    scale: Literal["query", "scores", "softmax"] = "query"
    """What takes attention's scale. On an encoding or as softmax's beta, it rounds nothing."""
    projections: Literal["head", "whole", "joined"] = "joined"
    """One projection for each head, one each for q, k and v, or one for q and k together."""
    rope: Literal["halves", "split", "swap"] = "split"
    """Slice each head in two, project the halves apart, or add a copy with its halves swapped."""
    norm: Literal["native", "mirror", "centred"] = "native"
    """RmsNorm; the backend's quicker LayerNorm over x and −x, whose mean is zero; or LayerNorm
    over x alone, which is the one choice that costs accuracy."""
    norm_pieces: int = 2
    """Cut a norm's rows into up to this many runs, which the backend spreads over threads."""
    mlp_pieces: int = 1
    """Cut the gate and up projections into this many runs of channels."""
    experts: Literal["slots", "fewer", "all"] = "slots"
    """A slot for each expert that the rows could choose, whose weights a Mux picks; such slots only
    where they are fewer than the experts; or every expert as a constant. Graphs share the experts'
    weights only if all of them have slots, or none."""
    logit_pieces: int = 6
    """Cut a projection that gives the graph's one row of output into up to this many runs."""
    height: int | None = None
    """Fold the rows into an image this high, as the NPU's tiles are 8 high and 4 wide. By default
    16, or 128 from 1,024 rows on, but 8 in a model that is 1,024 wide or more."""
    order: Literal["stage", "head"] = "stage"
    """Add all of a layer's queries before its scores, or each just before it is used."""
    wide_products: bool = True
    """Multiply 16-bit recurrent state whole, as HTP v73 can, or else a byte at a time."""
    schedule: int | None = None
    """One of the backend's own alternative schedulers, which Qualcomm calls P points."""
