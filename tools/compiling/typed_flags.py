"""The flags of `npuc compile` as keyword arguments, for type checkers and editors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict


class CompileFlags(TypedDict, total=False):
    """`npuc compile --help` describes each. A test keeps this in step with the options classes."""

    soc: str | None
    mode: Literal["hybrid", "npu-prefill", "cpu", "lookahead"]
    context: int
    chunk: int | None
    extra_graphs: bool | None
    rung: Sequence[int]
    length: Sequence[int]
    one_graph: bool | None
    verify_rows: int | None
    ngram: int | None
    window: int | None
    gcap: int | None
    runtime: Literal["npuc", "genie"]
    max_shard_size: str | None
    share_weights: bool | None
    vtcm: int | None
    quant: str | None
    kv_bits: Literal[8, 16] | None
    calibration: str | Path | None
    calibration_tokens: int | None
    probe_token: Sequence[int]
    repair: bool
    size_budget: str | None
    speed_budget: float | None
    rounding: Literal["nearest", "compensated"] | None
    cpu_quant: Literal["q8_0", "q4_0", "f32"] | None
    attention_on: Literal["npu", "cpu"]
    pin: Sequence[str]
    strict: bool
    lowering: Literal["tuned", "baseline"]
    lora: Sequence[str | Path]
    trust_remote_code: bool
    pipeline: str | None
    load: Sequence[str | Path]
    add_pass: Sequence[str]
    before: Sequence[str]
    after: Sequence[str]
    gate: bool
    max_kl: float | None
    gate_tokens: int
    examples: str | Path | None
    emulator_check: Literal["none", "sample", "all"] | None
    jobs: int
    max_memory: str | None
    cluster: str | None
