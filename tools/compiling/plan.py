"""What a compile will make and need, estimated from the model's configuration alone."""

from __future__ import annotations

import functools
import itertools
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import psutil
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.dialects.interfaces.state import Appended, Appending, Recurrent
from npuc.dialects.llm.mixtures import Mixture, idle_weights, mixtures_in
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model.entries import entry_of, generates
from npuc.importers.config import ModelConfig
from npuc.ir import remarks
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.files import cache_root
from npuc.ir.graphs import users
from npuc.ir.locations import module_path
from npuc.ir.rewriting import returned
from npuc.ir.sizes import size_text
from npuc.ir.tensors import shape_of
from npuc.passes.htp.set_target import shares_weights
from npuc.passes.options import CompileOptions
from npuc.passes.quant.compensate_weights import compensation_memory
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.recipes import FAST
from npuc.passes.quant.scope import is_tower
from npuc.passes.steps.bind_kv_cache import check_context
from npuc.passes.steps.shard_cuts import Run, cut
from npuc.passes.steps.shard_sizes import Size, shard_limit
from npuc.targets.htp.limits import SESSION_BYTES, count_sessions, session_warnings
from npuc.targets.htp.memory import finalize_memory, most_weights
from npuc.tools.compiling.jobs import JobOptions

LARGEST_PHONE = 24 * 10**9
# Fitted to benchmarks/compile_time.py and benchmarks/large_models.py, for one core.
_OWN_MEMORY = 300 * 10**6
_OWN_COPIES_OF_A_TENSOR = 3
_BINARY_BYTES_A_NODE = 700
_BUNDLE_BYTES_A_NODE = 1300
_STARTING_SECONDS = 5
_OUR_SECONDS_A_WEIGHT = 2.5e-7  # about half of it in the gate and the emulator's check
_COMPENSATION_SECONDS_A_WEIGHT = 4e-7
_CPU_SECONDS_A_WEIGHT = 8e-8
_VENDOR_SECONDS_A_WEIGHT = 2e-8
_VENDOR_SECONDS_A_SCORE = 5.5e-7
_SECONDS_A_NODE = 2.5e-3
_NODES_A_SLOT = 14
_SECONDS_A_CHOICE = 5e-9  # for each weight that a slot could choose


@attrs.frozen
class Shard:
    """One context binary: the modules that it runs from and to, and its sizes in bytes."""

    first: str
    last: str
    weights: int
    binary: int
    cache: int
    host_memory: int
    buffers: int
    """Its graphs' other inputs and outputs."""

    @property
    def npu_memory(self) -> int:
        return self.binary + self.cache + self.buffers

    def beside(self, other: Shard) -> Shard:
        sizes = map(sum, zip(attrs.astuple(self)[2:], attrs.astuple(other)[2:], strict=True))
        return Shard(self.first, self.last, *sizes)


@attrs.frozen
class Plan:
    """Every figure is an estimate. Sizes are in bytes."""

    parameters: int
    active: int
    """Those that one token reads: fewer, in a mixture of experts."""
    shards: tuple[Shard, ...]
    bundle: int
    kv_cache: int
    phone_memory: int
    sessions: int
    """How many of the NPU's address spaces the shards take."""
    pass_memory: int
    """What npuc's own passes need, however the model is sharded."""
    host_memory: int
    host_disk: int
    seconds: int


def make_plan(config: ModelConfig, options: CompileOptions, function: FuncOp | None = None) -> Plan:
    function = function or config.function()
    with remarks.receiving(lambda _: None):
        check_context(options.context, ModelInfo(sliding_window=config.unbuilt_window(function)))
        runs = cut_of(function, options) if options.prefiller.has_fixed_shapes else []
        others = config.other_functions()
        cuts = [cut_of(each, options) for each in others] if runs else []
    graphs, once = options.graphs_in_a_binary, [run for each in cuts for run in each]
    # Another entry's graph joins the binary that has its own shard's number.
    joined = itertools.zip_longest(
        [_shard(run, config, options, graphs) for run in runs],
        *([_shard(run, config, options, 1) for run in each] for each in cuts),
    )
    shards = tuple(functools.reduce(Shard.beside, filter(None, each)) for each in joined)
    handed = sum(run.size.handed for run in (*runs, *once))
    nodes = graphs * sum(map(_nodes, runs)) + sum(map(_nodes, once))
    slots = [pair for run in runs for pair in _slots(run, options)]
    nodes += sum(count * _NODES_A_SLOT for _, count in slots)
    binaries = sum(shard.binary for shard in shards)
    on_cpu = sum(target.unsharded_bytes(config) for target in options.targets)
    compensates = any(target.compensates for target in options.targets)
    bundle = binaries + handed + on_cpu + nodes * _BUNDLE_BYTES_A_NODE
    kv_cache = cache_of(function.body.ops, options)
    kv_cache += sum(map(_numbers_kept, others)) * options.prefiller.cache_bits // 8
    copies = [options.prefiller, *[options.decoder] * options.phases.is_split]
    held = options.adapters.numbers_held(function) * sum(each.factor_bytes for each in copies)
    largest = 4 * max(map(math.prod, config.tensor_shapes().values()))
    pass_memory = _OWN_MEMORY + _OWN_COPIES_OF_A_TENSOR * largest
    if compensates:
        tokens = options.quantization.calibration_tokens
        pass_memory = max(pass_memory, _OWN_MEMORY + compensation_memory(function, tokens))
    seconds = (
        _STARTING_SECONDS
        + handed * (_OUR_SECONDS_A_WEIGHT + graphs * _VENDOR_SECONDS_A_WEIGHT)
        + nodes * _SECONDS_A_NODE
        + sum(count * each.weights_of(each.count) for each, count in slots) * _SECONDS_A_CHOICE
        + sum(_scores(run, options) for run in runs) * _VENDOR_SECONDS_A_SCORE
        + config.parameters * (_CPU_SECONDS_A_WEIGHT if on_cpu else 0)
        + config.parameters * (_COMPENSATION_SECONDS_A_WEIGHT if compensates else 0)
    )
    return Plan(
        parameters=config.parameters,
        active=config.parameters - idle_weights(function.body.ops),
        shards=shards,
        bundle=bundle,
        kv_cache=kv_cache,
        phone_memory=binaries + on_cpu + kv_cache + held + sum(shard.buffers for shard in shards),
        sessions=count_sessions(shard.npu_memory for shard in shards),
        pass_memory=pass_memory,
        host_memory=max([pass_memory, *(_OWN_MEMORY + shard.host_memory for shard in shards)]),
        host_disk=bundle + binaries + handed,
        seconds=math.ceil(seconds),
    )


def check_plan(plan: Plan, options: CompileOptions, host: JobOptions, output: Path) -> None:
    """Refuse what cannot fit, naming the options that would make it, and warn of what may not."""
    faults = [
        *_too_large_for_a_phone(plan, options),
        *_too_much_memory(plan, options, host),
        *_too_much_disk(plan, output),
    ]
    if faults:
        raise RefusalError(*faults)
    if plan.shards:
        sizes = [shard.npu_memory for shard in plan.shards]
        for warning in session_warnings(sizes, options.chip, *_ways_to_shrink(plan, options)):
            remarks.report(warning)


def _ways_to_shrink(plan: Plan, options: CompileOptions) -> Iterator[str]:
    if any(shard.binary > 1.9 * shard.weights for shard in plan.shards):
        yield "hold the weights once: --one-graph"
    if options.has_draft_model:
        yield "leave out --draft"
    if not options.quantization.recipe.has_4_bit_weights:
        yield "halve the weights: --quant w4a16"
    yield "use a smaller --context, or a smaller model"


def cut_of(function: FuncOp, options: CompileOptions) -> list[Run]:
    recipe = options.quantization.recipe
    vocabulary = shape_of(returned(function).operands[0])[-1]

    def size_of(weight: llm.WeightOp) -> Size:
        shape, user = shape_of(weight.result), next(users(weight.result))
        if isinstance(user, llm.LinearOp) and len(shape) == 2:
            precision = recipe.precision_at(module_path(user) or "").fitting(shape[1])
            precision = DEFAULT if is_tower(function) else precision
            has_errors = recipe.base == FAST and shape[0] == vocabulary and generates(function)
            errors = math.prod(shape) * has_errors
            return Size(precision.size_in_bytes(shape) + errors, math.prod(shape) + errors)
        if isinstance(user, llm.IndexedLinearOp):
            precision = recipe.precision_at(module_path(user) or "").for_experts()
            return Size(precision.size_in_bytes(shape), math.prod(shape), math.prod(shape))
        if isinstance(user, llm.EmbeddingOp):
            size = recipe.embedding_bytes((shape[0], shape[1]))
        else:
            size = math.prod(shape) * (4 if isinstance(user, llm.LinearOp) else 2)
        return Size(size, size)

    limit = shard_limit(options.max_shard_size, options.graphs_in_a_binary, options.shard_gigabytes)
    return cut(function, limit, size_of)


def _nodes(run: Run) -> int:
    """Roughly, in one lowered graph."""
    heads = [
        (shape_of(op.query)[1], shape_of(op.key)[1])
        for op in run.ops
        if isinstance(op, llm.AttentionOp)
    ]
    return 5 + sum(30 + 8 * queries + 6 * keys for queries, keys in heads)


def _slots(run: Run, options: CompileOptions) -> list[tuple[Mixture, int]]:
    """For each mixture of experts in each graph, how many of them it computes."""
    rows = [int(shape.partition("x")[0]) for shape in options.npu_shapes]
    return [(each, each.most_chosen(count)) for each in mixtures_in(run.ops) for count in rows]


def _scores(run: Run, options: CompileOptions) -> int:
    """Attention's scores in all the graphs. The vendor's compiler cuts them into tiles."""
    shapes = [shape.partition("x") for shape in options.npu_shapes]
    sizes = [(int(rows), int(length or options.context)) for rows, _, length in shapes]
    return sum(
        shape_of(op.query)[1] * rows * min(length, op.option("window", length) + rows)
        for op in run.ops
        if isinstance(op, llm.AttentionOp)
        for rows, length in sizes
    )


def _shard(run: Run, config: ModelConfig, options: CompileOptions, graphs: int) -> Shard:
    nodes = _nodes(run) + _NODES_A_SLOT * sum(count for _, count in _slots(run, options)) // graphs
    copies = 1 if shares_weights(options.share_weights, run.size.handed, options.chip) else graphs
    cache, states = cache_of(run.ops, options), cache_of(run.ops, options, tokens=0)
    a_row = cache_of(run.ops, options, tokens=1) - states + 4 * config.width
    return Shard(
        first=module_path(run.ops[0]) or "",
        last=module_path(run.ops[-1]) or "",
        weights=run.size.packed,
        binary=copies * run.size.packed + graphs * nodes * _BINARY_BYTES_A_NODE,
        cache=cache,
        host_memory=finalize_memory(run.size.burden, graphs, nodes),
        buffers=_rows_in_all(options) * a_row + graphs * states,
    )


def _rows_in_all(options: CompileOptions) -> int:
    """Over a binary's graphs. Each row has new cache entries, and a 16-bit input and output."""
    return sum(int(shape.partition("x")[0]) for shape in options.npu_shapes)


def _numbers_kept(function: FuncOp) -> int:
    """In the state that it leaves for a request."""
    if not ((entry := entry_of(function)) and entry.gives_state):
        return 0
    a_row = sum(math.prod(shape_of(each)[1:]) for each in returned(function).operands)
    return a_row * (entry.first.longest or 0)


def cache_of(ops: Iterable[Operation], options: CompileOptions, tokens: int | None = None) -> int:
    """The bytes that so many tokens leave, by default a whole context's."""
    if options.reads_whole_texts:
        return 0
    tokens = options.context if tokens is None else tokens
    entries: dict[Appended, int] = {}
    states = 0
    for op in ops:
        if isinstance(op, Appending) and not op.option("bidirectional"):
            entries |= dict.fromkeys(op.state(), min(tokens, op.option("window", tokens)))
        elif isinstance(op, Recurrent):
            states += math.prod(op.state().shape)
    numbers = sum(kept * math.prod(shape_of(each.entries)[1:]) for each, kept in entries.items())
    return numbers * options.prefiller.cache_bits // 8 + states * options.decoder.state_bytes


def _too_large_for_a_phone(plan: Plan, options: CompileOptions) -> Iterator[Diagnostic]:
    smaller_cache = ["use a smaller --context"]
    if plan.shards and options.prefiller.cache_bits > 8:
        smaller_cache.append("keep the cache in 8 bits: --kv-bits 8")
    if plan.phone_memory > LARGEST_PHONE:
        narrower = f"--quant {options.prefiller.narrow_weights}"
        yield Diagnostic(
            f"it would need about {size_text(plan.phone_memory)} on the phone, "
            f"and the largest have {size_text(LARGEST_PHONE)}",
            notes=(f"the KV cache is {size_text(plan.kv_cache)} of that",),
            help=(f"halve the weights with {narrower}, or take a smaller model", *smaller_cache),
        )
        return
    worst = max(plan.shards, key=lambda shard: shard.npu_memory, default=None)
    if worst and (needed := worst.npu_memory) > SESSION_BYTES:
        size = _megabytes(worst.weights * 0.75 * SESSION_BYTES / needed)
        yield Diagnostic(
            f"a shard with its KV cache would take about {size_text(needed)}, "
            f"and a session of the NPU can address {size_text(SESSION_BYTES)}",
            help=(f"cut smaller shards: --max-shard-size {size}", *smaller_cache),
        )


def _too_much_memory(plan: Plan, options: CompileOptions, host: JobOptions) -> Iterator[Diagnostic]:
    limit = host.memory_limit if host.max_memory else psutil.virtual_memory().total
    if plan.host_memory <= limit or host.cluster:
        return
    remedies, graphs = [], options.graphs_in_a_binary
    worst = max(plan.shards, key=lambda shard: shard.host_memory, default=None)
    if worst and plan.pass_memory <= limit:
        share = most_weights(limit - _OWN_MEMORY, graphs, 0) / most_weights(
            worst.host_memory, graphs, 0
        )
        if (fitting := 0.8 * share * worst.weights) > 1e6:
            remedies.append(f"cut smaller shards: --max-shard-size {_megabytes(fitting)}")
        # With fewer graphs, shards that nothing holds back would only grow.
        is_held = len(plan.shards) == 1 or options.max_shard_size
        weights = most_weights(worst.host_memory, graphs, 0)
        if graphs > 2 and is_held and _OWN_MEMORY + finalize_memory(weights, 2, 0) <= limit:
            remedies.append("build fewer graphs: --no-extra-graphs")
    if plan.pass_memory > limit and any(target.compensates for target in options.targets):
        remedies.append("round the weights by less text: --calibration-tokens 4096")
    if host.max_memory:
        remedies.append(f"allow it: --max-memory {_megabytes(plan.host_memory + 1e6)}")
    yield Diagnostic(
        f"compiling would need about {size_text(plan.host_memory)} of memory, and "
        f"{'--max-memory allows' if host.max_memory else 'this machine has'} {size_text(limit)}",
        help=tuple(remedies) or ("use a machine with more memory",),
    )


def _too_much_disk(plan: Plan, output: Path) -> Iterator[Diagnostic]:
    needs: dict[int, tuple[Path, int]] = {}
    for path, size in ((output, plan.bundle), (cache_root(), plan.host_disk - plan.bundle)):
        folder = next(each for each in (path.resolve(), *path.resolve().parents) if each.exists())
        device = folder.stat().st_dev
        needs[device] = (folder, size + needs.get(device, (folder, 0))[1])
    for folder, size in needs.values():
        if size > (free := shutil.disk_usage(folder).free):
            yield Diagnostic(
                f"compiling would write about {size_text(size)} to the disk that holds {folder}, "
                f"which has {size_text(free)} free",
                help=(
                    "free some with `npuc cache clear`, or put -o or NPUC_CACHE on another disk",
                ),
            )


def _megabytes(size: float) -> str:
    return f"{max(1, int(size / 1e6))}MB"
