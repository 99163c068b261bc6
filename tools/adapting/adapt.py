"""Carrying an adapter into a bundle's room, and holding the result to the float merge."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from npuc.importers.checkpoint import adapter_folder
from npuc.importers.contents import ADAPTERS
from npuc.importers.examples import read_examples
from npuc.importers.hf.adapter import FILES
from npuc.importers.switched import Adapter
from npuc.ir import cache, progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.files import replacing
from npuc.ir.options import as_text, option, sort_options
from npuc.passes.quant.reference import reference_of
from npuc.passes.quant.rooms import RANK, carried, peak_of, rooms_of
from npuc.runtime.executors import open_npu
from npuc.runtime.saturation import Saturation
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Twin
from npuc.targets.bundle.adapters import (
    MOST_STRENGTH,
    SUFFIX,
    adapter_bytes,
    identity_of,
    is_adapter_file,
    require_room,
)
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.compare import kl_limit
from npuc.tools.gate.gate import GateOptions
from npuc.tools.gate.generation import Standard, hold_generation, run_each_step
from npuc.tools.gate.schedule import MOST_TOKENS

_USUAL_TOKENS = 256


@attrs.frozen
class AdaptOptions:
    model: str | None = option(
        None,
        "the checkpoint that the bundle was compiled from, if it has moved",
        metavar="MODEL",
        converter=as_text,
    )
    gate: bool = option(True, "write the file without scoring it against the float merge")
    max_kl: float | None = option(
        None, "the KL past which the gate fails (default: the bundle's own)", metavar="KL", above=0
    )
    gate_tokens: int | None = option(
        None,
        f"the fewest tokens that the gate scores (default {_USUAL_TOKENS}, or with examples 1024)",
        metavar="N",
        least=1,
        most=MOST_TOKENS,
    )
    examples: Path | None = option(
        None, "the adapter's own task, to gate on as well", metavar="FILE.jsonl"
    )


def adapt(
    bundle: Bundle | str | Path, folder: str | Path, output: str | Path, **options: Any
) -> dict[str, Any]:
    """Write the PEFT adapter in `folder` as a file for this bundle, and give a report on it.

    The options are the flags of `npuc adapt`.
    """
    chosen, output = AdaptOptions(**sort_options(options, "option", AdaptOptions)[0]), Path(output)
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(Path(bundle).expanduser())
    _check_output(output, bundle)
    adapter = open_adapter(bundle, folder, chosen.model)
    with replacing(output) as partial:
        facts: dict[str, Any] = {
            "rank": adapter.rank,
            "most_strength": write_adapter(bundle, adapter, partial),
        }
        facts |= {"gate": _gate(bundle, adapter, partial, chosen)}
    return {"path": str(output), "bytes": output.stat().st_size, **facts}


def open_adapter(bundle: Bundle, folder: str | Path, model: str | None = None) -> Adapter:
    require_room(bundle)
    if RANK not in (manifest := bundle.manifest).reports:
        raise InputError(f"{bundle.path} is a copy for a device", help="name the original")
    if is_adapter_file(Path(folder)):
        raise InputError(f"{folder} is not a folder", help="name the one that PEFT saved")
    return Adapter.open(folder, model or manifest.model, manifest.reports.get(ADAPTERS, ()))


def write_adapter(bundle: Bundle, adapter: Adapter, file: Path) -> float:
    """Gives the most strength that it can take."""
    with progress.stage("carry the factors"):
        values = carried(adapter, rooms := rooms_of(bundle), bundle.manifest.held)
    scaled = values.keys() - {room.tensor("down") for room in rooms}
    strength = _most_strength({name: values[name] for name in scaled}, bundle, adapter)
    file.write_bytes(adapter_bytes(bundle, values, scaled, strength))
    return strength


def adapted_in_cache(bundle: Bundle, name: str | Path) -> Path:
    """The file for a PEFT folder, which is made the first time that it is asked for."""
    files = (adapter_folder(name) / file for file in FILES)
    key = cache.key_of(identity_of(bundle), *(cache.digest_of(f) for f in files if f.is_file()))
    if not cache.has(path := cache.folder("adapters") / f"{key}{SUFFIX}"):
        adapt(bundle, name, path)
        cache.seal(path)
    return path


def _check_output(output: Path, bundle: Bundle) -> None:
    if output.resolve().is_relative_to(bundle.path.resolve()):
        remedy = "write it elsewhere; `npuc deploy --adapter` sends it along"
        raise InputError(f"{output} is inside the bundle, which a compile replaces", help=remedy)
    if output.is_dir() or output.suffix in (".json", ".safetensors"):
        raise InputError(f"{output} cannot be an adapter's file", help=f"name, say, my{SUFFIX}")


def _most_strength(scaled: Mapping[str, Array], bundle: Bundle, adapter: Adapter) -> float:
    """The most that the factors can be multiplied by and still fit their types."""
    held = bundle.manifest.held
    shares = {name: float(np.abs(x).max()) / peak_of(held[name]) for name, x in scaled.items()}
    if (share := max(shares.values(), default=0)) > 1.001:
        name = max(shares, key=shares.__getitem__).partition(".")[2].rpartition(".")[0]
        cause = f"it changes {name} by {share:.2f} times as much as there is room for"
        raise _overflow(adapter, bundle, cause)
    return max(1, math.floor(100 / max(share, 1 / MOST_STRENGTH) + 0.01) / 100)


def _gate(bundle: Bundle, adapter: Adapter, file: Path, options: AdaptOptions) -> dict[str, Any]:
    if not options.gate:
        return {"skipped": "--no-gate was given"}
    own = bundle.manifest.reports.get("gate", {})
    limit = options.max_kl or own.get("max_kl") or kl_limit(bundle, reference_of(bundle))
    examples = read_examples(Path(options.examples)) if options.examples else []
    merged = adapter.merged.to_module(None)
    tokens = options.gate_tokens or (GateOptions().gate_tokens if examples else _USUAL_TOKENS)
    standard = Standard(merged, None, limit, tokens, examples, explains=False)
    with ExitStack() as stack:
        stepper = stack.enter_context(Stepper(bundle, npu := open_npu(bundle, "twin", stack)))
        stepper.adapt(file)
        try:
            return hold_generation(bundle, stepper, standard) | {"max_kl": limit}
        except RefusalError as error:
            notes = (
                [f"without an adapter, the bundle has KL {own['kl']:.3g}"] if "kl" in own else []
            )
            if isinstance(npu, Twin):
                npu.observer = saturation = Saturation()
                with progress.stage("find what overflows"):
                    run_each_step(bundle, stepper)
                notes.append(", ".join(saturation.report().lines()))
            raise _overflow(adapter, bundle, error.diagnostics[0].message, *notes) from None


def _overflow(adapter: Adapter, bundle: Bundle, cause: str, *notes: str) -> RefusalError:
    remedy = f"compile again with --adapter-sample {adapter.folder}, so that the ranges cover it"
    message = f"{adapter.folder} overflows the bundle's ranges: {cause}"
    if not bundle.manifest.binaries:
        message = f"{adapter.folder} does not fit the bundle: {cause}"
        remedy = "check that the checkpoint is the bundle's own, or compile with a finer --quant"
    return RefusalError(Diagnostic(message, notes=notes, help=(remedy,)))
