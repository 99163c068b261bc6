"""Running a module on seeded inputs, to see whether a pass changed what it computes."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp, f32, f64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.model.entries import entries, entry_of
from npuc.dialects.model.ports import Features, Pixels, Text
from npuc.dialects.step.ops import CallOp
from npuc.dialects.step.simulate import Simulation, language_models
from npuc.dialects.step.variants import caches, most_past
from npuc.importers.media.samples import feature_samples
from npuc.ir import tensors
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, run_function
from npuc.ir.locations import module_path, source_of
from npuc.ir.rewriting import functions, returned
from npuc.ir.syntax import to_python
from npuc.ir.text import weights_in

_OPEN_SIZE = 5
_TOKENS, _PAST_A_WINDOW, _MOST_TOKENS = 48, 32, 4200
_FEW_ROWS, _SAMPLED = 2, 256
_LOGITS = "the logits"


def tokens_for(*modules: ModuleOp) -> int:
    """The length of a text that passes every window, if all the modules can hold one."""
    ops = (op for module in modules for op in module.walk() if "window" in op.attributes)
    windows = (to_python(op.attributes["window"]) for op in ops)
    wanted = max([_TOKENS, *(size + _PAST_A_WINDOW for size in windows if isinstance(size, int))])
    towers = (entry.port(Pixels) for module in modules for entry in entries(module))
    wanted += max((port.longest // port.merge**2 for port in towers if port), default=0)
    buffers = (cache.describe() for module in modules for cache in caches(module))
    return min(wanted, _MOST_TOKENS, *(b.capacity for b in buffers if b.lifetime == "sequence"))


@attrs.frozen
class Results:
    """A module's real outputs by name: its entries', and those of functions that nothing calls."""

    arrays: dict[str, Array]
    rounded: bool
    """Whether the module computes in anything narrower than float32."""
    tokens: int
    samples: dict[str, list[Array]]
    """Some elements of each named value, from each time that it was computed."""

    @staticmethod
    def of(module: ModuleOp, tokens: int | None = None) -> "Results":
        tokens, samples = tokens or tokens_for(module), dict[str, list[Array]]()

        def sample(value: SSAValue, array: Array) -> None:
            if value.name_hint and isinstance(op := value.owner, Operation) and op.operands:
                some = np.ravel(tensors.to_real(array, value))[:: max(1, array.size // _SAMPLED)]
                label = f"%{value.name_hint}" + f", at {source_of(op)}" * bool(module_path(op))
                samples.setdefault(label, []).append(some.copy())

        context = Context(on_result=sample)
        called = {op.symbol for op in module.walk() if isinstance(op, CallOp)}
        arrays = _run_entries(Simulation(module, context), module, tokens)
        for function in functions(module):
            if entry_of(function) is None and function.sym_name.data not in called:
                arrays |= _run_alone(function, context)
        return Results(arrays, _is_rounded(module), tokens, samples)

    def change_from(self, earlier: "Results") -> tuple[float, str]:
        """The largest relative change in any output, and which output that is."""
        pairs = {n: (old, self.arrays[n]) for n, old in earlier.arrays.items() if n in self.arrays}
        changes = [(_relative_change(*pair), name) for name, pair in pairs.items()]
        if _LOGITS in pairs and math.isfinite(_relative_change(*pairs[_LOGITS])):
            # A fault may show in only a few tokens, where rounding shows in all.
            rows = [*map(_relative_change, *pairs[_LOGITS])]
            changes.append((max(rows) / 2, f"the logits of token {np.argmax(rows)}, halved,"))
        return max(changes, default=(math.inf if earlier.arrays else 0.0, "every result"))

    def first_departure(self, earlier: "Results", tolerance: float) -> str | None:
        """The first value that has kept its name and its size, and not its elements."""
        for turn in range(max(map(len, self.samples.values()), default=0)):
            for name, runs in self.samples.items():
                olds = earlier.samples.get(name, [])
                is_alike = turn < len(runs) == len(olds) and runs[turn].shape == olds[turn].shape
                if is_alike and _relative_change(olds[turn], runs[turn]) > tolerance:
                    return name
        return None


def _run_entries(simulation: Simulation, module: ModuleOp, count: int) -> dict[str, Array]:
    """Those that leave state for others come first."""
    arrays: dict[str, Array] = {}
    port, seen = None, list[tuple[Text, list[Array]]]()
    for entry in sorted(simulation.entries, key=lambda each: not each.serves):
        first = simulation.entries[entry][0]
        if isinstance(entry.first, Pixels):  # a pass may rotate its rows, so only the logits count
            port, view = entry.first, feature_samples(entry.first, held_out=True)[-1]
            seen = [(view, simulation.see(view))]
            continue
        if isinstance(entry.first, Features):
            row = simulation.read(entry.name, feature_samples(entry.first, held_out=True)[-1])
            arrays |= {f"what {entry.name} gives": row} if row.size else {}
            continue
        logits = tensors.shape_of(returned(first).operands[0])[-1] if entry.generates else 2
        tokens = np.random.RandomState(0).randint(0, entry.tokens.size or max(logits, 1), count)
        if entry.generates:
            turns = _turns(language_models(module), count) if caches(module) else None
            text = Text(tokens.tolist())
            if port and (spare := count - len(seen[0][1][0])) >= _TOKENS:
                tokens[tokens == port.token] -= 1
                tokens[spare // 2 : spare // 2 - spare] = port.token
                text = entry.showing(port, tokens.tolist(), seen)
            found = simulation.logits(text, turns=turns)
            # Adding to all of a token's logits changes nothing that the model says.
            arrays[_LOGITS] = found - found.mean(axis=-1, keepdims=True)
            continue
        for length in (3, min(count, entry.tokens.longest or count, _PAST_A_WINDOW // 2)):
            row = simulation.read(entry.name, Text(tokens[:length].tolist()))
            arrays |= {f"what {entry.name} gives for {length} tokens": row} if row.size else {}
    return arrays


def _turns(steps: Sequence[FuncOp], count: int) -> dict[int, FuncOp | None]:
    """Each step takes a few tokens at the text's start and near its end, so that each both reads
    a cache that others wrote, and writes what others read. None is for any step."""
    order = [*sorted(steps, key=most_past), None]
    starts = (count - _FEW_ROWS * len(order), 0)
    return {start + _FEW_ROWS * at: each for start in starts for at, each in enumerate(order)}


def _run_alone(function: FuncOp, context: Context) -> dict[str, Array]:
    arguments = [_seeded_argument(argument, seed) for seed, argument in enumerate(function.args)]
    pairs = zip(
        run_function(function, arguments, context), returned(function).operands, strict=True
    )
    return {
        f"result {index} of @{function.sym_name.data}": tensors.to_real(*pair)
        for index, pair in enumerate(pairs)
    }


def _seeded_argument(argument: SSAValue, seed: int) -> Array:
    random = np.random.RandomState(seed)
    shape = [_OPEN_SIZE if size == tensors.OPEN else size for size in tensors.shape_of(argument)]
    if not tensors.is_integer(argument):
        return tensors.from_real(np.asarray(random.standard_normal(shape), np.float32), argument)
    lookups = (use.operation for use in argument.uses)
    sizes = [tensors.shape_of(op.table)[0] for op in lookups if isinstance(op, llm.EmbeddingOp)]
    return tensors.from_real(random.randint(0, min(sizes, default=2), shape), argument)


def _is_rounded(module: ModuleOp) -> bool:
    values = (value for op in module.walk() for value in (*op.operands, *op.results))
    if any(tensors.element_of(v) not in (f32, f64) and not tensors.is_integer(v) for v in values):
        return True
    parts = (part for weight in weights_in(module) for part in weight.walk())
    return any(part.function == "from_blocks" for part in parts)


def _relative_change(before: Array, after: Array) -> float:
    """The root mean square of the difference, over that of the values."""
    if np.squeeze(before).shape != np.squeeze(after).shape:
        return math.inf
    old, new = (np.ravel(array).astype(np.float64) for array in (before, after))
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return math.inf
    size, difference = np.linalg.norm(old[finite]), np.linalg.norm(new[finite] - old[finite])
    change = float(difference) / max(float(size), 1e-6)
    return change if math.isfinite(change) else math.inf
