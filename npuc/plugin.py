"""What plugins are written with. `docs/reference/plugins.md` describes each name."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.importers.checkpoint import Checkpoint, DecoderConfig, open_checkpoint
from npuc.importers.model import import_model
from npuc.importers.stored import stored_shapes
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.interpreter import run_function
from npuc.ir.locations import module_path
from npuc.ir.ops import TensorOp, require
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.plugins import Importer, NamedPipeline
from npuc.ir.remarks import remark, warn
from npuc.ir.rewriting import Build, apply_patterns, erase_unused, functions, replace
from npuc.ir.tensors import element_of, shape_of
from npuc.ir.text import parse_module, print_module
from npuc.ir.verify import at_op
from npuc.ir.weights import Weight, concat, from_array, stored
from npuc.runtime.drafters.drafter import Draft, Drafter
from npuc.tools.opt.testing import assert_same_results, check_file

__all__ = [
    "Build",
    "Checkpoint",
    "Context",
    "DecoderConfig",
    "Draft",
    "Drafter",
    "Importer",
    "InputError",
    "ModuleOp",
    "ModulePass",
    "NamedPipeline",
    "TensorOp",
    "Tokenizer",
    "Weight",
    "apply_patterns",
    "assert_same_results",
    "at_op",
    "check_file",
    "concat",
    "element_of",
    "erase_unused",
    "from_array",
    "functions",
    "import_model",
    "llm",
    "module_path",
    "open_checkpoint",
    "parse_module",
    "print_module",
    "qdq",
    "remark",
    "replace",
    "require",
    "run_function",
    "run_pipeline",
    "shape_of",
    "stored",
    "stored_shapes",
    "users",
    "warn",
]
