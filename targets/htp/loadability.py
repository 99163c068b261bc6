"""Whether a context binary will load on a SoC. The x86 backend loads any, so it cannot say."""

from collections.abc import Iterator

from npuc.ir.diagnostics import Diagnostic
from npuc.ir.sizes import size_text
from npuc.targets.htp.limits import FIRST_TO_SHARE_WEIGHTS, SESSION_BYTES
from npuc.targets.htp.metadata import HTP_BACKEND
from npuc.targets.htp.records import BinaryInfo
from npuc.targets.socs import Soc, soc_with_model


def built_for(info: BinaryInfo) -> str:
    soc = soc_with_model(info.soc_model or 0)
    if soc:
        return str(soc)
    model = f"SoC model {info.soc_model}" if info.soc_model else "no SoC in particular"
    return f"{model} (HTP v{info.arch})" if info.arch else model


def memory_needed(info: BinaryInfo) -> int:
    """Shared weights count once, and so does spill-fill, as graphs run one at a time."""
    once = ("shared_weight", "spill_fill")
    own = sum(
        size for g in info.graphs for part, size in g.memory_bytes.items() if part not in once
    )
    common = (max((g.memory_bytes.get(part, 0) for g in info.graphs), default=0) for part in once)
    return max(info.size, own + sum(common))


def obstacles(info: BinaryInfo, soc: Soc, place: str) -> Iterator[Diagnostic]:
    """Errors keep it from loading; warnings may."""
    again = (f"compile it again with --soc {soc.name}",)
    maker = soc_with_model(info.soc_model or 0)
    arch = info.arch or (maker and maker.arch)
    if info.backend != HTP_BACKEND:
        message = f"this binary is for QNN's backend number {info.backend}, not for the HTP"
        yield Diagnostic(message, code="H070", place=place, help=again)
        return
    if arch is None:
        message = f"QAIRT {info.sdk} did not record which HTP version this binary is for"
        yield Diagnostic(message, "warning", "H070", place)
    elif arch != soc.arch:
        message = f"this binary is for {built_for(info)}, and will not load on {soc}"
        note = "a binary holds code for one HTP version, though the x86 emulator loads it as any"
        yield Diagnostic(message, code="H070", place=place, notes=(note,), help=again)
    elif maker and maker.has_float and not soc.has_float:
        tensors = (tensor for graph in info.graphs for tensor in (*graph.inputs, *graph.outputs))
        if any(tensor.dtype.is_float for tensor in tensors):
            message = f"this binary has float inputs or outputs, and {soc} has no float unit"
            note = (
                "it runs only if they are just quantized and dequantized, which it does not record"
            )
            yield Diagnostic(message, "warning", "H011", place, notes=(note,), help=again)
    if (vtcm := max((graph.vtcm_mb or 0 for graph in info.graphs), default=0)) > soc.vtcm_mb:
        message = f"this binary needs {vtcm} MB of VTCM, and {soc} has {soc.vtcm_mb} MB"
        yield Diagnostic(message, code="H071", place=place, help=again)
    if info.shares_weights and soc.arch < FIRST_TO_SHARE_WEIGHTS:
        message = f"this binary shares weights, which needs HTP v{FIRST_TO_SHARE_WEIGHTS} or later"
        yield Diagnostic(message, "warning", place=place, help=again)
    if (needed := memory_needed(info)) > SESSION_BYTES:
        most = size_text(SESSION_BYTES)
        message = f"this binary needs {size_text(needed)}, and a session of the HTP holds {most}"
        remedy = "compile it again with a smaller --max-shard-size"
        yield Diagnostic(message, "warning", place=place, help=(remedy,))
