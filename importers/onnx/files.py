"""Reading and writing ONNX files, with their sizes fixed and their constants folded."""

from __future__ import annotations

import filecmp
import math
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto, external_data_helper, helper, version_converter

from npuc.dialects.qnn.builder import Names
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.files import numbered, replacing

Dims = Mapping[str, int | Sequence[int]]
_OLDEST_OPSET = 13
_LARGEST_FILE = (1 << 31) - (1 << 26)
_SMALLEST_EXTERNAL = 1024
_QUIET = 4


def read_structure(path: Path) -> ModelProto:
    """The model without its external data."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = ModelProto()
    if not model.graph.output:
        message = f"{path} is not an ONNX model, or it is damaged or cut short"
        raise InputError(message, help="copy it again, or export it again")
    return model


def has_external_data(model: ModelProto) -> bool:
    return any(map(external_data_helper.uses_external_data, model.graph.initializer))


def opset_of(model: ModelProto) -> int:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def inputs_of(model: ModelProto) -> list[ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def _fix_sizes(model: ModelProto, dims: Dims, path: Path) -> None:
    """`dims` has a size for a symbol, or a whole shape for an input."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in inputs_of(model)}
    symbols = {dim.dim_param for shape in inputs.values() for dim in shape} - {""}
    sizes = {name: size for name, size in dims.items() if name in symbols and isinstance(size, int)}
    for name in dims.keys() - sizes.keys():
        if name not in inputs:
            raise unknown_name("open size or input", name, (*symbols, *inputs))
        given = dims[name]
        shape, declared = [given] if isinstance(given, int) else given, inputs[name]
        declared.extend(onnx.TensorShapeProto.Dimension() for _ in shape if not len(declared))
        known = [sizes.get(dim.dim_param, max(0, dim.dim_value)) for dim in declared]
        if len(shape) != len(known) or any(
            k not in (0, s) for k, s in zip(known, shape, strict=True)
        ):
            wanted = "x".join(str(size or "?") for size in known)
            raise InputError(f"'{name}' has the shape {wanted}, not {'x'.join(map(str, shape))}")
        for dim, size in zip(declared, shape, strict=True):
            sizes |= {dim.dim_param: size} if dim.dim_param else {}
            dim.dim_value = size
    flags: dict[str, str] = {}
    for name, declared in inputs.items():
        for dim in (dim for dim in declared if dim.dim_param in sizes):
            dim.dim_value = sizes[dim.dim_param]
        unset = [dim for dim in declared if dim.dim_value <= 0 and dim.dim_param not in sizes]
        if all(dim.dim_param for dim in unset):
            flags |= dict.fromkeys((dim.dim_param for dim in unset), "SIZE")
        else:
            flags[name] = "x".join(str(max(0, dim.dim_value) or "SIZE") for dim in declared)
    if flags:
        words = " ".join(f"--dim {shlex.quote(f'{name}={size}')}" for name, size in flags.items())
        raise InputError(f"{path} has open sizes, and QNN needs them fixed", help=f"add {words}")
    if dims:
        del model.graph.value_info[:]
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")


def _name_nodes(model: ModelProto) -> bool:
    """A node that has no name gets its first output's. False if each had one of its own."""
    given = [node.name for node in model.graph.node]
    names, seen = Names(given), {""}
    for node in model.graph.node:
        if node.name in seen:
            node.name = names.fresh(node.name or next(iter(node.output), node.op_type))
        seen.add(node.name)
    return given != [node.name for node in model.graph.node]


def read_model(path: Path, dims: Dims) -> ModelProto:
    """The whole model, with fixed sizes and a name for each node."""
    model = read_structure(path)
    _fix_sizes(model, dims, path)
    _name_nodes(model)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        message = f"cannot read the external data of {path}: {error}"
        raise InputError(message, help="keep the data file beside the model") from None
    return model


def write_model(model: ModelProto, path: Path, external: bool = False) -> None:
    """With `external`, or if it is too large for one file, its weights go in `PATH.data`.

    If other contents have that name, they may be another model's weights, so it takes a number.
    """
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    with replacing(path) as partial:
        if not external and size < _LARGEST_FILE:
            partial.write_bytes(model.SerializeToString())
            return
        copy, data = ModelProto(), path.with_name(f"{path.name}.data")
        copy.CopyFrom(model)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for tensor in copy.graph.initializer:
                if len(tensor.raw_data) >= _SMALLEST_EXTERNAL:
                    external_data_helper.set_external_data(tensor, data.name)
            external_data_helper.write_external_data_tensors(copy, folder)
            if (written := Path(folder, data.name)).exists():
                data = next(place for place in numbered(data) if _is_free_for(written, place))
                entries = (e for tensor in copy.graph.initializer for e in tensor.external_data)
                for entry in (entry for entry in entries if entry.key == "location"):
                    entry.value = data.name
            partial.write_bytes(copy.SerializeToString())
            if written.exists() and not data.exists():
                written.replace(data)


def _is_free_for(file: Path, place: Path) -> bool:
    if not os.path.lexists(place):
        return True
    return not place.is_symlink() and filecmp.cmp(file, place, shallow=False)


def runtime_errors() -> tuple[type[Exception], ...]:
    """ONNX Runtime's errors, which have no base class of their own."""
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    kinds = ("Fail", "InvalidGraph", "InvalidArgument", "NotImplemented", "RuntimeException")
    return tuple(getattr(state, kind) for kind in kinds)


def cpu_session(path: Path | bytes, optimized: Path | None = None) -> Any:
    """ONNX Runtime on the CPU. It changes the graph only if it is to save it, `optimized`."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, where no variable does it
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = _QUIET
    options.intra_op_num_threads = int(isinstance(path, bytes))  # a lone node needs no pool
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if optimized:
        options.graph_optimization_level = levels.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{optimized.name}.data"
        )
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _complete_shapes(model: ModelProto) -> None:
    """ONNX Runtime does not write the shapes of all the tensors that it adds or moves."""
    graph = model.graph
    small = [each for each in graph.initializer if math.prod(each.dims) < _SMALLEST_EXTERNAL]
    large = (
        helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in graph.initializer
        if math.prod(each.dims) >= _SMALLEST_EXTERNAL
    )
    typed = [value for value in graph.value_info if value.HasField("type")]
    inputs = [*inputs_of(model), *large]
    bare = helper.make_graph(graph.node, "bare", inputs, graph.output, small, value_info=typed)
    with suppress(onnx.shape_inference.InferenceError):
        light = helper.make_model(bare, opset_imports=model.opset_import)
        inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
        del graph.value_info[:], graph.output[:]
        graph.value_info.extend(inferred.value_info)
        graph.output.extend(inferred.output)


def simplified(model: ModelProto, folder: Path, source: Path) -> ModelProto:
    """The model as a provider is offered it: folded, with every shape and a DQ for each reader."""
    if 0 < opset_of(model) < _OLDEST_OPSET:
        # An op of another domain can defeat the converter. Little here minds an older opset.
        with suppress(RuntimeError, ValueError, version_converter.ConvertError):
            model = version_converter.convert_version(model, _OLDEST_OPSET)
    # If it changes nothing, ONNX Runtime writes the shapes only of tensors that are listed.
    listed = {value.name for value in (*model.graph.value_info, *model.graph.output)}
    computed = (name for node in model.graph.node for name in node.output if name)
    model.graph.value_info.extend(ValueInfoProto(name=n) for n in computed if n not in listed)
    given, folded = folder / "given.onnx", folder / "folded.onnx"
    write_model(model, given)
    try:
        cpu_session(given, folded)
    except runtime_errors() as error:
        if "NOT_IMPLEMENTED" in str(error):  # the CPU lacks a kernel, which the NPU may have
            return onnx.shape_inference.infer_shapes(model, data_prop=True)
        reason = str(error).split(" : ", 3)[-1].replace(str(given), str(source)).strip()
        raise InputError(f"ONNX Runtime cannot load {source}: {reason}") from None
    result = onnx.load(folded)
    used = {
        "",
        *(each.domain for each in model.opset_import),
        *(n.domain for n in result.graph.node),
    }
    imports = [each for each in result.opset_import if each.domain in used]
    del result.opset_import[:]
    result.opset_import.extend(imports)
    _complete_shapes(result)
    # Where the CPU has no kernel, an op's definition is written out, unnamed and after the folding.
    return simplified(result, folder, source) if _name_nodes(result) else result
