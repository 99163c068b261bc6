"""Running a module on seeded inputs, to see whether a pass changed what it computes."""

import math
import sys

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp, f32, f64
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.step.ops import CallOp
from npuc.dialects.step.simulate import language_models, logits_of
from npuc.dialects.step.variants import caches
from npuc.ir import tensors
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, NpucError, RefusalError
from npuc.ir.interpreter import run_function
from npuc.ir.pass_manager import Observer
from npuc.ir.plugins import crash_error
from npuc.ir.rewriting import functions, returned
from npuc.ir.text import weights_in

EXACT_TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 0.1
_OPEN_SIZE = 5
_TOKENS = 8


@attrs.frozen
class Results:
    """A module's real outputs by name: its logits, and those of functions that nothing calls."""

    arrays: dict[str, Array]
    rounded: bool
    """Whether the module computes in anything narrower than float32."""

    @staticmethod
    def of(module: ModuleOp) -> "Results":
        arrays = {}
        if models := language_models(module):
            vocabulary = tensors.shape_of(returned(models[0]).operands[0])[-1]
            count = min([_TOKENS, *(cache.describe().capacity for cache in caches(module))])
            tokens = np.random.RandomState(0).randint(0, max(vocabulary, 1), count)
            arrays["the logits"] = logits_of(module, tokens.tolist())
        called = {op.symbol for op in module.walk() if isinstance(op, CallOp)}
        for function in functions(module):
            if function not in models and function.sym_name.data not in called:
                arrays |= _run_alone(function)
        return Results(arrays, _is_rounded(module))

    def change_from(self, earlier: "Results") -> tuple[float, str]:
        """The largest relative change in any output, and which output that is."""
        shared = [name for name in earlier.arrays if name in self.arrays]
        changes = ((_relative_change(earlier.arrays[n], self.arrays[n]), n) for n in shared)
        return max(changes, default=(math.inf if earlier.arrays else 0.0, "every result"))


def _run_alone(function: FuncOp) -> dict[str, Array]:
    arguments = [_seeded_argument(argument, seed) for seed, argument in enumerate(function.args)]
    pairs = zip(run_function(function, arguments), returned(function).operands, strict=True)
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


def _results(module: ModuleOp, when: str) -> Results:
    headline = f"the module cannot be run {when}"
    try:
        return Results.of(module)
    except NpucError as error:
        raise InputError(headline, *error.diagnostics) from None
    except Exception as error:
        raise crash_error(headline, error) from error


@attrs.define
class ResultChecker(Observer):
    """Runs the module after each pass, and stops at the first that changes its results."""

    tolerance: float | None = None
    verbose: bool = True
    _earlier: Results | None = None

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        if index == 0:
            self._earlier = _results(module, f"before the pass '{step.name}'")
            if not self._earlier.arrays:
                raise RefusalError("the module has no function whose results could be compared")

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        earlier, self._earlier = self._earlier, _results(module, f"after the pass '{step.name}'")
        assert earlier is not None
        change, output = self._earlier.change_from(earlier)
        usual = ROUNDED_TOLERANCE if earlier.rounded or self._earlier.rounded else EXACT_TOLERANCE
        tolerance = usual if self.tolerance is None else self.tolerance
        if change <= tolerance:
            if self.verbose:
                print(f"{step.name}: results moved by {change:.2g}", file=sys.stderr)
            return
        size = f"{change:.3g} of the values' size" if math.isfinite(change) else "beyond comparison"
        raise RefusalError(
            Diagnostic(
                f"the pass '{step.name}' changed the module's results",
                notes=(
                    f"the change in {output} is {size}; the tolerance is {tolerance:g}",
                    f"it is pass {index + 1} of the pipeline, and the first to do so",
                ),
                help=(f"see what it did with --print-ir-diff --print-ir-after={step.name}",),
            )
        )
