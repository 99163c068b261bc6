"""Specimens of the ops on images: [batch, height, width, channels], or with a depth."""

import functools
import math
from random import Random
from typing import Any

from npuc.dialects.qnn.graph import DataType, tensor_param
from npuc.dialects.qnn.op_table import CONVOLUTIONS, POOLS
from npuc.dialects.qnn.shapes import Dims
from survey.specimens.layout import Layout, Maker, any_width, divisor, switch


def _each(count: int, options: list[int], random: Random) -> list[int]:
    """A number for each axis, mostly the same one."""
    first = random.choice(options)
    is_even = random.choice([True] * 4 + [False])
    return [first if is_even else random.choice(options) for _ in range(count)]


def _pads(spans: list[int], random: Random) -> list[list[int]]:
    style = random.choice(["same"] * 6 + ["none"] * 4 + ["after", "after", "wide"])
    return [
        {
            "same": [(span - 1) // 2, span // 2],
            "none": [0, 0],
            "after": [0, min(1, span - 1)],
            "wide": [span, span],
        }[style]
        for span in spans
    ]


def _convolution(op: str, dims: Dims, random: Random) -> Layout:
    count, channels, is_transposed = len(dims) - 2, dims[-1], op.startswith("Transpose")
    window = _each(count, [1, 1, 3, 3, 3, 2, 4, 5, 7][: 7 if count == 3 else None], random)
    strides = _each(count, [1, 1, 1, 1, 2, 2, 2, 3, 4] + [2, 2] * is_transposed, random)
    dilations = _each(count, [1] * (20 if is_transposed else 7) + [2, 2, 3], random)
    dilations = [1] if op == "TransposeConv1d" else dilations
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]
    params: dict[str, Any] = {"stride": strides, "pad_amount": _pads(spans, random)}
    if max(dilations) > 1 or (not is_transposed and random.choice([True, False])):
        params["dilation"] = dilations
    groups = random.choice([1] * 5 + [divisor(channels, random), channels])
    outputs = any_width(random) if groups == 1 else channels * random.choice([1, 1, 2])
    weight = (channels // groups, outputs)
    if op.startswith("DepthWise"):
        weight = (1, outputs := channels * random.choice([1, 1, 1, 1, 2, 3]))
    else:
        params["group"] = groups if groups > 1 else random.choice([1, None])
    if is_transposed:
        weight = (channels, outputs // groups)
        params["output_padding"] = random.choice([None, [0] * count, [s - 1 for s in strides]])
    if count == 1:
        params = {key: v[0] if isinstance(v, list) else v for key, v in params.items()}
    return Layout([(*window, *weight), (outputs,)], params)


def _pool(op: str, dims: Dims, random: Random) -> Layout:
    count = len(dims) - 2
    window = _each(count, [2, 2, 3, 3, 1, 5, 7], random)
    strides = random.choice([window, *[_each(count, [1, 1, 2, 2, 3], random)] * 2])
    pads = _pads(window, random)
    if random.choice([False] * 5 + [True]):
        window, pads = list(dims[1:-1]), [[0, 0]] * count
        strides = random.choice([window, [1] * count])
    params: dict[str, Any] = {"filter_size": window, "stride": strides, "pad_amount": pads}
    if op != "L2Pool2d":
        params["rounding_mode"] = random.choice([None, 0, 1])
    if "Avg" in op:
        params["count_pad_for_edges"] = switch(random)
    return Layout(params=params)


def _resized(dims: Dims, random: Random) -> Dims:
    factors = [2, 2, 2, 4, 3, 1.5, 0.5, 0.3, 1]
    tenths = _each(len(dims[1:-1]), [round(10 * factor) for factor in factors], random)
    sizes = (max(1, size * tenth // 10) for size, tenth in zip(dims[1:-1], tenths, strict=True))
    return (dims[0], *sizes, dims[-1]) if len(dims) > 1 else dims


def _resize(dims: Dims, random: Random) -> Layout:
    mode = random.choice([1, 0, 0, 0, 1, 2])
    params = {
        "interpolation_mode": mode,
        "transformation_mode": random.choice([0, 1, 2, 3, 3, None]),
        "nearest_mode": random.choice([2, 2, 0, 1, 3, None]) if mode == 0 else None,
        "exclude_outside": random.choice([False, False, None, None, True]),
        "cubic_coeff": random.choice([-0.75, -0.5, None]) if mode == 2 else None,
    }
    if mode and random.choice([False] * 7 + [True]):
        params["nearest_mode"] = random.choice([0, 1, 2, 3])
    result = _resized(dims, random)
    if random.choice([False] * 11 + [True]):
        result = random.choice([(*result[:-1], 2 * dims[-1]), (2 * dims[0], *result[1:])])
    return Layout(params=params, results=[result])


def _resize_2d(op: str, dims: Dims, random: Random) -> Layout:
    corners, centres = random.choice([(False, False), (True, False), (False, True), (None, None)])
    params = {"align_corners": corners, "half_pixel_centers": centres}
    if op == "ResizeBilinear":
        params["antialias"] = random.choice([None] * 5 + [False, True])
    return Layout(params=params, results=[_resized(dims, random)])


def _grid_sample(dims: Dims, random: Random) -> Layout:
    grid = (*_resized(dims, random)[:-1], len(dims) - 2)
    modes = {"mode": random.choice([0, 0, 1]), "padding_mode": random.choice([0, 0, 1, 2])}
    return Layout([grid], {"align_corners": switch(random), **modes})


def _blocks(op: str, dims: Dims, random: Random) -> Layout:
    batch, height, width, depth = dims
    whole = {"SpaceTo": math.gcd(height, width), "DepthTo": depth, "BatchTo": batch}[op[:7]]
    power = 1 if op.startswith("Space") else 2
    side = random.choice([n for n in (2, 2, 2, 4, 3, 1) if whole % n**power == 0])
    block = random.choice([[side, side]] * 6 + [[1, side], [side, 1]])
    if "Batch" not in op:
        return Layout(params={"block_size": block, "mode": random.choice([0, 1, None])})
    edges = random.choice([None, [[0, 0], [0, 0]], [[0, size] for size in block]])
    return Layout(params={"block_size": block, "crops" if power == 2 else "pad_amount": edges})


def _channel_norm(op: str, dims: Dims, random: Random) -> Layout:
    params: dict[str, Any] = {} if op == "Batchnorm" else {"epsilon": 1e-5}
    if op == "GroupNorm":
        params["group"] = divisor(dims[-1], random)
    elif op == "InstanceNorm":
        params["mode"] = random.choice([None] * 4 + [0] * 4 + [1])
        params["region"] = random.choice([None] * 6 + [0] * 6 + [1, 2])
        params["normalize_variance"] = random.choice([None] * 4 + [True] * 4 + [False])
    return Layout([dims[-1:]] * 2, params)


def _lrn(dims: Dims, random: Random) -> Layout:
    params = {"radius": random.choice([2, 1, 4]), "alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    return Layout(params={**params, "region": random.choice([0, 0, None, 1])})


def _patches(dims: Dims, random: Random) -> Layout | None:
    size, stride, rate = (random.choice(each) for each in ([2, 3, 1], [1, 2], [1, 1, 2]))
    is_same = random.choice([False, True])
    lost = 0 if is_same else (size - 1) * rate
    sizes = [-(-(each - lost) // stride) for each in dims[1:3]]
    params = {"size": [size] * 2, "stride": [stride] * 2, "rate": [rate] * 2}
    result = (dims[0], *sizes, size * size * dims[3])
    return Layout(params={**params, "padding": int(is_same)}, results=[result])


def _columns(dims: Dims, random: Random) -> Layout:
    """Im2Col of an image, or Col2Im of what that gives, with a window of 2 by 1."""
    params = {"kernel_size": [2, 1], "stride": [2, 1], "pad_amount": [[0, 0], [0, 0]]}
    if len(dims) == 3:
        return Layout(params=params, results=[(dims[0], 2, dims[2], dims[1] // 2)])
    return Layout(params=params, results=[(dims[0], 2 * dims[3], dims[1] // 2 * dims[2])])


def _glimpse(dims: Dims, random: Random) -> Layout:
    size = [min(each, random.choice([2, 4])) for each in dims[1:3]]
    params = {"size": size, "centered": switch(random), "normalized": switch(random)}
    noise = random.choice([2, 0, 1, None])
    return Layout([(dims[0], 2)], {**params, "noise": noise}, [(dims[0], *size, dims[3])])


def _regions(op: str, dims: Dims, random: Random) -> Layout:
    count, side = random.choice([4, 1, 16]), random.choice([2, 7])
    params: dict[str, Any] = {"resize_dims": [side, side]}
    if op == "RoiAlign":
        samples = random.choice([2, 1, -1, None])
        params = {"num_samples_y": samples, "num_samples_x": samples, "aligned": switch(random)}
        params["img_size_ratio"] = tensor_param([1.0, 1.0], DataType.F32)
    return Layout([(count, 4), (count,)], params, [(count, side, side, dims[3])])


def _suppression(op: str, dims: Dims, random: Random) -> Layout:
    batch, boxes = dims[:2]
    classes, kept = random.choice([3, 1, 8]), random.choice([2, 8])
    params = {"iou_threshold": 0.5, "score_threshold": random.choice([0.25, None])}
    if op == "NonMaxSuppression":
        params["max_boxes_selected"] = kept
        return Layout([(batch, classes, boxes)], params, [(batch * classes * kept, 3), (1,)])
    if op == "CombinedNms":
        params |= {"max_boxes_per_class": kept, "max_total_boxes": kept, "score_threshold": 0.25}
        classes = dims[2]
    results = [(batch, kept, 4), (batch, kept), (batch, kept), (batch,)]
    return Layout([(batch, boxes, classes)], params, results)


def _detection(dims: Dims, random: Random) -> Layout:
    batch, boxes, kept = *dims[:2], random.choice([4, 10])
    params = {
        "delta_scaling_factors": tensor_param([10.0, 10.0, 5.0, 5.0], DataType.F32),
        "confidence_threshold": 0.25,
        "iou_threshold": 0.5,
        "nms_type": random.choice([1, 0, None]),
        "detection_limit": kept,
    }
    results = [(batch, kept), (batch, kept, 4), (batch, kept), (batch,)]
    return Layout([(batch, boxes, 4), (batch * boxes, 4)], params, results)


def _named(maker: Any, *ops: str) -> dict[str, Maker]:
    return {op: functools.partial(maker, op) for op in ops}


LAYOUTS: dict[str, Maker] = {
    **_named(_convolution, *CONVOLUTIONS),
    **_named(_pool, *POOLS),
    "Resize": _resize,
    **_named(_resize_2d, "ResizeBilinear", "ResizeNearestNeighbor"),
    "GridSample": _grid_sample,
    **_named(_blocks, "DepthToSpace", "SpaceToDepth", "BatchToSpace", "SpaceToBatch"),
    **_named(_channel_norm, "Batchnorm", "InstanceNorm", "GroupNorm"),
    "Lrn": _lrn,
    "ExtractPatches": _patches,
    **dict.fromkeys(("Im2Col", "Col2Im"), _columns),
    "ExtractGlimpse": _glimpse,
    "ArgbToRgb": lambda dims, _: Layout(
        params={"input_order": 0, "reverse_output": False}, results=[(*dims[:3], 3)]
    ),
    "BatchPermutation": lambda dims, _: Layout([dims[:1]], results=[dims]),
    "Correlation1D": lambda dims, _: Layout(
        [dims], {"displacement": 1, "shift": 0}, [(*dims[:3], 3)]
    ),
    "ImageProjectionTransform": lambda dims, random: Layout(
        [(1, 8)], {"interpolation_mode": random.choice([0, 1])}, [dims]
    ),
    **_named(_regions, "RoiAlign", "CropAndResize"),
    "HeatMapMaxKeyPoint": lambda dims, _: Layout(
        [(dims[0], 4)], results=[(dims[0], dims[3]), (dims[0], dims[3], 2)]
    ),
    **_named(_suppression, "NonMaxSuppression", "MultiClassNms", "CombinedNms"),
    "DetectionOutput": _detection,
}

RANKS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(LAYOUTS, (4,)),
    **{op: (int(op[-2]) + 2,) for op in (*CONVOLUTIONS, *POOLS)},
    **dict.fromkeys(("Resize", "InstanceNorm", "GroupNorm"), (4, 4, 4, 3, 5)),
    **dict.fromkeys(("Batchnorm", "Lrn"), (4, 4, 4, 3, 2, 5)),
    "GridSample": (4, 4, 4, 5),
    **dict.fromkeys(("NonMaxSuppression", "MultiClassNms", "DetectionOutput", "Col2Im"), (3,)),
}
"""The ranks that each op's input can have, with the usual one first."""

BOXES = ("NonMaxSuppression", "MultiClassNms", "CombinedNms")
"""The ops whose input's last axis is a box's four corners."""
