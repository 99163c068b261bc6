"""A GGUF file, as llama.cpp's converter and quantizer write it."""

import math
from pathlib import Path

from npuc.dialects import blocks
from npuc.importers.config import LM_HEAD, ModelConfig
from npuc.importers.contents import LAYER_NUMBER, Checkpoint, check_tensors
from npuc.importers.family import InGguf, families
from npuc.importers.gguf.config import ROPE_TENSORS, Contents
from npuc.importers.gguf.joined import Parts, joined_parts
from npuc.importers.settings import Settings
from npuc.importers.stored import require_dequantizable
from npuc.importers.tokenizers import gguf as gguf_tokenizer
from npuc.ir.weights import Weight, stored


def read_config(path: Path) -> ModelConfig:
    contents = Contents.read(path)
    return _family(contents.settings).read(contents)


def open_file(path: Path) -> Checkpoint:
    contents = Contents.read(path)
    family = _family(contents.settings)
    model = family.read(contents)
    shapes = model.tensor_shapes()
    expected = {_gguf_name(name, family): shape for name, shape in shapes.items()}
    unused = {*ROPE_TENSORS, *(_gguf_name(name, family) for name in model.unused_tensors())}
    found = {name: t.shape for name, (_, t) in contents.tensors.items() if name not in unused}
    parts = joined_parts(found, expected)
    for name, (whole, _) in parts.items():
        found.pop(whole, None)
        found[name] = expected[name]
    check_tensors(expected, found, model.layers, path)
    weights = {name: _weight(contents, name, family, model, parts) for name in shapes}
    weights.setdefault(LM_HEAD, weights[model.EMBEDDING])
    tokenizer = gguf_tokenizer.read_tokenizer(contents.settings)
    return Checkpoint(model, weights, tokenizer, tuple(contents.files), path)


def _family(settings: Settings) -> InGguf:
    known = {each.gguf.architecture: each.gguf for each in families().values() if each.gguf}
    if (name := settings.text("general.architecture")) not in known:
        remedy = f"npuc imports {', '.join(known)}; a plugin can add a family"
        if name == "clip":
            remedy = "name the text model's file: npuc takes neither images nor sound"
            raise settings.wrong("general.architecture", "is a vision or audio tower", remedy)
        raise settings.wrong("general.architecture", "is an unknown architecture", remedy)
    if settings.text("general.type", "model") != "model":
        raise settings.wrong("general.type", "is not a whole model")
    # People add notes under names of their own, but a fork of llama.cpp adds numbers.
    numbers = {key: value for key, value in settings.values.items() if not isinstance(value, str)}
    Settings(numbers, settings.source).only(
        (f"{owner}.*" for owner in (name, "general", "tokenizer", "split", "quantize", "training")),
        "use a file that llama.cpp's own tools wrote, or the original checkpoint",
    )
    return known[name]


def _gguf_name(name: str, family: InGguf) -> str:
    layer = LAYER_NUMBER.match(name)
    prefix, name = (f"blk.{layer[1]}.", name[layer.end() :]) if layer else ("", name)
    module, _, role = name.rpartition(".")
    return prefix + (family.modules.get(name) or f"{family.modules[module]}.{role}")


def _weight(
    contents: Contents, name: str, family: InGguf, model: ModelConfig, parts: Parts
) -> Weight:
    """Q8_0 and Q4_0 matrices stay in their blocks, which the CPU target then takes as they are."""
    own_name, rows = parts.get(own_name := _gguf_name(name, family), (own_name, None))
    file, tensor = contents.tensors[own_name]
    require_dequantizable(file, own_name)
    block_format = tensor.type.lower()
    in_blocks = block_format in blocks.FORMATS and len(tensor.shape) >= 2
    weight = Weight("stored", (file, own_name, "blocks")) if in_blocks else stored(file, own_name)
    weight = weight.slice(0, rows.start, rows.stop) if rows else weight
    weight = family.restore(model, name, weight)
    if in_blocks and len(tensor.shape) > 2:  # experts' blocks are one matrix
        weight = weight.reshape([math.prod(tensor.shape[:-1]), -1])
    return blocks.as_blocks(weight, block_format, tensor.shape[-1]) if in_blocks else weight
