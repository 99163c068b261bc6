"""Projections of one input, which llama.cpp's converter may stack into one tensor."""

from collections.abc import Mapping
from itertools import accumulate
from typing import TypeAlias

from npuc.ir.tensors import Shape

Parts: TypeAlias = dict[str, tuple[str, range]]
"""For a tensor's name: the tensor that holds it, and which rows."""

_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def joined_parts(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> Parts:
    parts = Parts()
    for whole in found.keys() - expected.keys():
        module = whole.rpartition(".")[0].rpartition(".")[2]
        names = [whole.replace(module, part) for part in _JOINED.get(module, ())]
        if names and all(name in expected and name not in found for name in names):
            ends = [0, *accumulate(expected[name][0] for name in names)]
            if found[whole] == (ends[-1], *expected[names[0]][1:]):
                for name, start, stop in zip(names, ends, ends[1:], strict=False):
                    parts[name] = whole, range(start, stop)
    return parts
