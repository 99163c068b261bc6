"""A rule's conditions in English."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations

from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qnn.graph import Node, Role, Tensor
from npuc.dialects.qnn.op_table import MODES, spec_of
from npuc.targets.htp.rules.facts import TYPE_NAMES, centre, slots
from npuc.targets.htp.rules.table import Condition
from npuc.targets.socs import SOCS, Soc

# For a fact that is yes or no, both phrases. For any other, one that takes the value.
_ABOUT_A_TENSOR: dict[str, str | tuple[str, str]] = {
    "type": "is {}",
    "kind": "is {}",
    "bits": "has {} bits",
    "rank": "has {} axes",
    "size": "has {} elements",
    "scalar": ("is a single number", "has several elements"),
    "encoding": "is {}",
    "centred": ("has zero at its middle code", "does not have zero at its middle code"),
    "zero_offset": ("has offset 0", "has an offset other than 0"),
    "along_outputs": ("has scales along the output channels", "has scales along another axis"),
    "block": "has blocks of {}",
    "span": "has a range of {}",
    "source": "is {}",
    "maker": "comes from {}",
    "reader": "goes to {}",
    "recoded": ("is encoded unlike the result", "is encoded like the result"),
    "retyped": ("has a type unlike the result's", "has the result's type"),
    "heads": ("has several heads (its third axis from the end)", "has one head"),
    "groups": ("has a fourth axis from the end that is over 1", "has one group of heads"),
    "fifth_broadcast": (
        "is broadcast along the first of five axes",
        "is not broadcast along the first of five axes",
    ),
    "same_offset": ("has the result's offset", "has an offset unlike the result's"),
    "broadcast": ("is broadcast", "is not broadcast"),
    "batched": ("is a batch of matrices", "is one matrix"),
    "per_channel": ("varies along the last axis at most", "varies along other axes than the last"),
    "matches_axes": ("has an axis for each of `axes`", "does not have one axis for each of `axes`"),
}
_ABOUT_THE_NODE: dict[str, str | tuple[str, str]] = {
    "arch": "the HTP's version is {}",
    "float": ("the HTP has floats", "the HTP has no floats"),
    "channel_scales": ("an operand has a scale for each channel", "each operand has one scale"),
    "family": ("it is written with `operation`", "it is written as an op of its own"),
    "operands": "it has {} operands",
    "rank": "its largest tensor has {} axes",
    "width": "the last axis has {} elements",
    "width_aligned": ("the last axis is a multiple of 32", "the last axis is no multiple of 32"),
    "width_by_four": ("the last axis is a multiple of 4", "the last axis is no multiple of 4"),
    "width_power_of_two": ("the last axis is a power of two", "the last axis is no power of two"),
    "rows": "the input has {} rows",
    "rows_by_eight": ("its rows are a multiple of 8", "its rows are no multiple of 8"),
    "batched": ("the input is a batch of matrices", "the input is one matrix"),
    "outer_batched": (
        "an axis before the last three is over 1",
        "all but the last three axes are 1",
    ),
    "axes": "it works along {} axes",
    "last_axis": ("it works along the last axis", "it does not work along the last axis"),
    "first_axis": ("it works along the first axis", "it does not work along the first axis"),
    "axis_depth": "its axis is {} before the last",
    "axis_given": ("`axis` is given", "`axis` is not given"),
    "keep_dims": ("`keep_dims` is set", "`keep_dims` is not set"),
    "scaled": ("its factor is not 1", "its factor is 1"),
    "columns": "the result has {} columns",
    "columns_aligned": ("the columns are a multiple of 32", "the columns are no multiple of 32"),
    "inner": "it sums {} products",
    "transpose_in0": ("`transpose_in0` is set", "`transpose_in0` is not set"),
    "transpose_in1": ("`transpose_in1` is set", "`transpose_in1` is not set"),
    "ranks_equal": ("its operands' ranks are equal", "its operands' ranks differ"),
    "pointwise": ("its filter is 1×1", "its filter is larger than 1×1"),
    "strided": ("it has a stride over 1", "its strides are 1"),
    "leading_one": ("the input's first axis is 1", "the input's first axis is over 1"),
    "negative_axis": ("`axis` is negative", "`axis` is not negative"),
    "grouped": ("its channels are in groups", "its channels are one group"),
    "depthwise": ("each input channel is a group", "a group has several input channels"),
    "channels_kept": ("it keeps the number of channels", "it changes the number of channels"),
    "window": "its window is {} wide",
    "window_square": ("its window is square", "its window is not square"),
    "window_covers": ("its window covers the input", "its window is smaller than the input"),
    "stride": "its stride is {}",
    "strides_equal": ("its strides are equal", "its strides differ"),
    "stride_over_window": ("its stride is over its window", "its stride is within its window"),
    "dilated": ("it has a dilation over 1", "its dilations are 1"),
    "dilation_is_stride": ("its dilation equals its stride", "its dilation and stride differ"),
    "padded": ("it pads or crops", "it neither pads nor crops"),
    "pad_over_window": ("it pads by a whole window", "it pads by less than a window"),
    "depth_strided": ("it has a stride in depth", "it has no stride in depth"),
    "depth_dilated": ("it has a dilation in depth", "it has no dilation in depth"),
    "output_padded": ("`output_padding` is set", "`output_padding` is not set"),
    "reduces": ("it makes an axis smaller", "it makes no axis smaller"),
    "whole_factor": ("it scales by whole numbers", "it scales by a fraction"),
    "shrinks": ("it drops an axis", "it drops no axis"),
    "spare_results": (
        "its result has more rows than there are scores",
        "its result has no more rows than there are scores",
    ),
    "scheme": "`scheme` is {}",
    "k": "`k` is {}",
    "index_depth": "an index names {} axes",
    "rows_in_vtcm": "VTCM holds {} of a tensor's rows, and not all",
}
_VALUES = {
    "input": "a graph input",
    "constant": "a constant",
    "none": "no other op",
    "lpbq": "LPBQ",
    "narrow": "per-channel in under 8 bits",
    "other": "another size",
}
_MOST_CHIPS = 5
_RELATIONS = {"=": "{}", "!=": "anything but {}", "<=": "at most {}", ">=": "at least {}"}


def role_of(node: Node, tensor: Tensor) -> str:
    """What the tensor is to its op: `weight`, `second operand`, `result`."""
    spec = spec_of(node)
    if tensor in node.outputs:
        return "result"
    return spec.operand_name(node.inputs.index(tensor)) if spec else "operand"


def _setting(node: Node, condition: Condition) -> str:
    """A condition on a parameter that is a fact under its own name."""
    name, value = condition.fact, condition.value
    if value in ("yes", "no", "unset"):
        is_set = (value == "yes") == (condition.relation == "=")
        return f"`{name}` is {'set' if is_set else 'not set'}"
    modes = MODES.get(node.type, {}).get(name, ())
    numbered = f"{value} ({modes.index(value)})" if value in modes else value
    return f"`{name}` is {_RELATIONS[condition.relation].format(numbered)}"


def clause(node: Node, condition: Condition) -> str:
    slot, _, name = condition.fact.rpartition(".")
    phrases = (_ABOUT_A_TENSOR if slot else _ABOUT_THE_NODE).get(name)
    if phrases is None:
        return _setting(node, condition)
    if isinstance(phrases, tuple):
        text = phrases[(condition.value == "yes") != (condition.relation == "=")]
    else:
        value = _VALUES.get(str(condition.value), condition.value)
        text = phrases.format(_RELATIONS[condition.relation].format(value))
    if not slot:
        return text
    spec = spec_of(node)
    role = "result" if slot == "out" or not spec else spec.operand_name(int(slot[-1]))
    return f"its {role} {text}"


def clauses(node: Node, conditions: Iterable[Condition]) -> str:
    """All of them, with each tensor named once."""
    phrases, subject = [], None
    for text in dict.fromkeys(clause(node, condition) for condition in conditions):
        start = re.match(r"its .*?(?= (is|has|does|comes|goes) )", text)
        is_same = start and start[0] == subject
        phrases.append(text.removeprefix(f"{subject} ") if is_same else text)
        subject = start and start[0]
    return listed(phrases) if phrases else "it is used at all"


def tensor_of(node: Node, condition: Condition) -> Tensor | None:
    return slots(node).get(condition.fact.partition(".")[0])


def listed(items: Iterable[str], last: str = "and") -> str:
    *first, final = items
    return f"{', '.join(first)} {last} {final}" if first else final


def described(tensor: Tensor) -> str:
    """Such as `u16 [1, 8, 64], offset -20000, a graph input`."""
    parts, encoding = [f"{TYPE_NAMES[tensor.dtype]} {list(tensor.dims)}"], tensor.encoding
    if isinstance(encoding, Blockwise):
        parts.append(f"LPBQ in {encoding.blocks} blocks along axis {encoding.axis}")
    elif isinstance(encoding, PerAxis):
        parts.append(
            f"{f'{encoding.bits} bits, ' * bool(encoding.bits)}scales along axis {encoding.axis}"
        )
    elif encoding:
        parts.append(f"scale {encoding.scale:.4g}, offset {encoding.offset}")
    place = {Role.INPUT: "a graph input", Role.CONSTANT: "a constant"}.get(tensor.role)
    return ", ".join([*parts, place] if place else parts)


def wanted_offset(tensor: Tensor, condition: Condition) -> int | None:
    """The offset with which a condition on offsets would no longer hold, if there is just one."""
    name = condition.fact.rpartition(".")[2]
    wanted = {"centred": centre(tensor.dtype), "zero_offset": 0}.get(name)
    return wanted if condition.value == "no" else None


def chips(socs: Iterable[Soc]) -> str:
    """Such as `SM8635, SM7675, SM7635 and 9 more`."""
    names = [soc.name for soc in socs]
    shown = names[:_MOST_CHIPS]
    return listed([*shown, f"{len(names) - len(shown)} more"] if names[len(shown) :] else shown)


def what_it_needs(working: Iterable[Soc]) -> list[str] | None:
    """The capabilities that pick exactly these SoCs, if any do."""
    chosen = set(working)
    oldest, least = min(soc.arch for soc in chosen), min(soc.vtcm_mb for soc in chosen)
    first = next(soc for soc in SOCS if soc.arch == oldest)
    capabilities = {
        f"HTP v{oldest} or later ({first.product or first.name} and on)": {
            soc for soc in SOCS if soc.arch >= oldest
        },
        "a float unit": {soc for soc in SOCS if soc.has_float},
        f"{least} MB of VTCM": {soc for soc in SOCS if soc.vtcm_mb >= least},
    }
    for count in range(len(capabilities) + 1):
        for needs in combinations(capabilities, count):
            if set(SOCS).intersection(*(capabilities[need] for need in needs)) == chosen:
                return list(needs)
    return None


def where_it_works(working: Sequence[Soc]) -> str:
    if not working:
        return "no SoC takes this as it is"
    if needs := what_it_needs(working):
        return f"this needs {listed(needs)}"
    others = [soc for soc in SOCS if soc not in working]
    if 0 < len(others) < len(working):
        return f"this works on every SoC but {chips(others)}"
    return f"this works on {chips(working)}"
