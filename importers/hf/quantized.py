"""Checkpoints that GPTQ, AWQ, llm-compressor, bitsandbytes or an FP8 export has quantized.

Each matrix becomes an expression that gives the floats that its codes stand for.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping

import attrs

from npuc.importers.hf.quantization_config import REMEDY, stated_sizes
from npuc.importers.settings import Settings
from npuc.importers.stored import FLOAT_TYPES, Place
from npuc.ir.diagnostics import InputError
from npuc.ir.tensors import Shape
from npuc.ir.weights import Weight

_WORD = 32
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies
_LARGEST_BLOCK = 4096
# npuc calibrates activations and the cache itself.
_OF_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point"),
)


@attrs.frozen
class _Module:
    """A quantized matrix's stored tensors. Each is taken out of `places` as it is used."""

    path: str
    shape: Shape
    places: dict[str, Place]
    settings: Settings

    def find(self, role: str) -> Place | None:
        return self.places.get(f"{self.path}.{role}")

    def take(self, role: str, *shapes: Shape) -> Place:
        if (place := self.places.pop(name := f"{self.path}.{role}", None)) is None:
            raise self.settings.error(f"the tensor {name} is missing")
        if shapes and place.shape not in shapes:
            raise self.misshapen(place)
        return place

    def misshapen(self, place: Place) -> InputError:
        return self.settings.error(
            f"the tensor {place.name} has the shape {list(place.shape)}, which does not suit a "
            f"quantized matrix of {list(self.shape)}",
            "check that the configuration and the weights come from the same model",
        )

    def bits_in(self, role: str, axis: int, count: int) -> int:
        """From the tensor's size, since a checkpoint may give each module bits of its own."""
        place = self.places[f"{self.path}.{role}"]
        bits = place.shape[axis] * _WORD // count if len(place.shape) == 2 else 0
        if not 1 <= bits <= 8:
            raise self.misshapen(place)
        return bits

    def unpacked(self, role: str, shape: Shape, axis: int, bits: int, plus: int = 0) -> Weight:
        words = (*shape[:axis], math.ceil(shape[axis] * bits / _WORD), *shape[axis + 1 :])
        if (place := self.take(role, words)).type != "I32":
            raise self.settings.error(f"{place.name} has the type {place.type}, not I32", REMEDY)
        return Weight("unpack", (place.codes, bits, axis, shape[axis], plus))

    def block(self, scales: Place, counts: Shape, stated: list[int]) -> tuple[int, ...]:
        """The rows and columns that share a scale. A stated size tells of a short last run."""
        block = []
        for size, count in zip(self.shape, counts, strict=True):
            fitting = (n for n in (*stated, size // max(count, 1) or 1) if -(-size // n) == count)
            if (step := next(fitting, None)) is None:
                raise self.misshapen(scales)
            block.append(step)
        return tuple(block)

    def groups(self, role: str) -> tuple[Weight, ...]:
        """Each column's group, if the columns were quantized out of order."""
        return (self.take(role, self.shape[1:]).codes,) if self.find(role) else ()


def take_quantized(
    places: dict[str, Place], expected: Mapping[str, Shape], settings: Settings
) -> dict[str, Weight]:
    """The expected matrices that are stored quantized. Their tensors are taken out of `places`."""
    for name in [name for name in places if name.rpartition(".")[2] in _OF_ACTIVATIONS]:
        del places[name]
    found, read = {}, _METHODS[settings.text("quant_method")]
    for name, shape in expected.items():
        module = _Module(name.removesuffix(".weight"), shape, places, settings)
        if len(shape) == 2 and (weight := read(module)):
            found[name] = weight
            # AutoGPTQ gave every projection a bias, of zeros where the model has none.
            bias = module.find("bias")
            if bias and f"{module.path}.bias" not in expected and not bias.floats.read().any():
                module.take("bias")
    return found


def _by_input(module: _Module) -> tuple[Weight, int, tuple[int, ...]]:
    """GPTQ's and AWQ's scales, which are stored by input; how many a row has; and their block."""
    scales = module.take("scales")
    if scales.shape[1:] != module.shape[:1]:
        raise module.misshapen(scales)
    block = module.block(scales, scales.shape[::-1], stated_sizes(module.settings))
    return scales.floats.transpose(), scales.shape[0], block


def _gptq(module: _Module) -> Weight | None:
    if not module.find("qweight"):
        return None
    (outputs, inputs), settings = module.shape, module.settings
    bits, (scales, groups, block) = module.bits_in("qweight", 0, inputs), _by_input(module)
    # The first format stores each zero point less one.
    is_first = settings.get("format") != "gptq_v2"
    codes = module.unpacked("qweight", (inputs, outputs), 0, bits).transpose()
    zeros = module.unpacked("qzeros", (groups, outputs), 1, bits, int(is_first)).transpose()
    order = module.groups("g_idx")
    return Weight("from_codes", (f"{bits}-bit GPTQ", codes, zeros, scales, block, *order))


def _awq(module: _Module) -> Weight | None:
    if not module.find("qweight"):
        return None
    (outputs, inputs), (scales, groups, block) = module.shape, _by_input(module)

    def by_output(role: str, rows: int) -> Weight:
        words = module.unpacked(role, (rows, outputs), 1, 4).reshape([-1, len(_AWQ_PLACES)])
        return Weight("take", (words, 1, _AWQ_PLACES)).reshape([rows, outputs]).transpose()

    codes, zeros = by_output("qweight", inputs), by_output("qzeros", groups)
    return Weight("from_codes", ("4-bit AWQ", codes, zeros, scales, block))


def _scaled(module: _Module) -> Weight | None:
    """Codes as `[outputs, inputs]`: integers packed into words, or one number to a byte."""
    whole, is_packed = module.find("weight"), bool(module.find("weight_packed"))
    if not is_packed and (whole is None or whole.type in FLOAT_TYPES):
        return None
    scales = module.take("weight_scale_inv" if module.find("weight_scale_inv") else "weight_scale")
    counts = (*scales.shape, 1, 1)[:2]
    block = module.block(scales, counts, stated_sizes(module.settings))
    zeros: Weight | int = 0
    if is_packed:
        # Packing made the codes unsigned, by adding half their range.
        bits = module.bits_in("weight_packed", 1, module.shape[1])
        codes, zeros = module.unpacked("weight_packed", module.shape, 1, bits), 2 ** (bits - 1)
        format = f"{bits}-bit compressed-tensors"
        module.places.pop(f"{module.path}.weight_shape", None)
    else:
        if (place := module.take("weight", module.shape)).type == "U8":
            raise module.settings.error(f"{place.name} has the type U8, not I8 or FP8", REMEDY)
        codes, format = place.codes, "8-bit compressed-tensors" if place.type == "I8" else "FP8"
    if (given := module.find("weight_zero_point")) and is_packed and given.type == "I32":
        zeros = module.unpacked("weight_zero_point", counts, 0, bits)
    elif given:
        zeros = module.take("weight_zero_point", scales.shape).codes.reshape(counts) * 1.0 + zeros
    arguments = codes, zeros, scales.floats.reshape(counts), block, *module.groups("weight_g_idx")
    return Weight("from_codes", (format, *arguments))


def _bitsandbytes(module: _Module) -> Weight | None:
    for kind in ("nf4", "fp4"):
        if module.find(role := f"weight.quant_state.bitsandbytes__{kind}"):
            return _by_table(module, kind, module.take(role))
    if not module.find("SCB"):
        return None
    if module.find("weight_format") and (order := module.take("weight_format")).codes.read().any():
        raise module.settings.error(f"{order.name} says that it is in a GPU's own order", REMEDY)
    if (place := module.take("weight", module.shape)).type != "I8":
        raise module.settings.error(f"{place.name} has the type {place.type}, not I8", REMEDY)
    scales = module.take("SCB", module.shape[:1]).floats.reshape([-1, 1]) * (1 / 127)
    block = 1, module.shape[1]
    return Weight("from_codes", ("8-bit bitsandbytes", place.codes, 0, scales, block))


def _by_table(module: _Module, kind: str, described: Place) -> Weight:
    """bitsandbytes' 4-bit codes. Under double quantization, their scales are codes too."""
    try:
        state = Settings(dict(json.loads(described.codes.read().tobytes())), described.file)
    except (ValueError, TypeError, RecursionError):
        raise module.settings.error(f"the tensor {described.name} is damaged") from None
    known = ("shape", "dtype", "blocksize", "nested_blocksize", "nested_dtype", "nested_offset")
    state.only(known, REMEDY, {"quant_type": [kind]})
    if state.get("shape") != [*module.shape]:
        raise state.wrong("shape", f"in {described.name} is not the model's {[*module.shape]}")
    format, count = f"{kind.upper()} bitsandbytes", math.prod(module.shape)

    def looked_up(codes: Place, count: int, prefix: str, entries: int) -> Weight:
        block = state.count(f"{prefix}blocksize", _LARGEST_BLOCK)
        table = module.take(f"weight.{prefix}quant_map", (entries,)).floats
        stored = module.take(f"weight.{prefix}absmax", (blocks := -(-count // block),))
        if prefix or not module.find("weight.nested_absmax"):
            scales = stored.floats
        elif type(offset := state.get("nested_offset")) in (int, float):
            scales = looked_up(stored, blocks, "nested_", 256) + float(offset)
        else:
            raise state.wrong("nested_offset", f"in {described.name} must be a number")
        return Weight("from_table", (format, codes.bytes, table, scales, block, count))

    return looked_up(module.take("weight"), count, "", 16).reshape(module.shape)


_METHODS: dict[str, Callable[[_Module], Weight | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _scaled,
    "fp8": _scaled,
    "bitsandbytes": _bitsandbytes,
}
