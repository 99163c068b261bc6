"""What plugins are written with. `docs/reference/plugins.md` describes each name."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, result_def
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.gradients import Differentiable, Elementwise
from npuc.dialects.interfaces.linearity import EndsInGain, PassesRotation, PassesScale
from npuc.dialects.interfaces.quantization import (
    GivesProbabilities,
    HasEncodings,
    MovesCodes,
    OperandRole,
)
from npuc.dialects.interfaces.structure import HeadWise, Normalization, RowWise
from npuc.dialects.model import ports
from npuc.dialects.model.entries import declare, entry_of
from npuc.dialects.model.ports import Entry
from npuc.dialects.qnn import plain as qnn
from npuc.importers.blocks import Blocks
from npuc.importers.checkpoint import Checkpoint, open_checkpoint
from npuc.importers.config import ModelConfig
from npuc.importers.decoder import DecoderConfig
from npuc.importers.encoder import EncoderConfig, encoder_config
from npuc.importers.family import Family
from npuc.importers.hf.config import decoder_config
from npuc.importers.model import import_model
from npuc.importers.settings import Settings
from npuc.importers.stored import stored_shapes
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.interpreter import run_function
from npuc.ir.locations import at_op, module_path
from npuc.ir.ops import TensorOp, require
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.plugins import Importer, NamedPipeline
from npuc.ir.registry import loaded
from npuc.ir.remarks import remark, warn
from npuc.ir.rewriting import Build, apply_patterns, erase_unused, functions, replace
from npuc.ir.tensors import element_of, shape_of
from npuc.ir.text import parse_module, print_module
from npuc.ir.weights import Weight, concat, from_array, stored
from npuc.passes.patterns.rewrite import Match, Rewrite, apply_rewrites
from npuc.runtime.drafter import Draft, Drafter
from npuc.targets.lowering import lowering
from npuc.tools.opt.testing import assert_same_results, check_file

__all__ = [
    "Blocks",
    "Build",
    "Checkpoint",
    "Context",
    "DecoderConfig",
    "Dialect",
    "Differentiable",
    "Draft",
    "Drafter",
    "Elementwise",
    "EncoderConfig",
    "EndsInGain",
    "Entry",
    "Family",
    "GivesProbabilities",
    "HasEncodings",
    "HeadWise",
    "Importer",
    "InputError",
    "Match",
    "ModelConfig",
    "ModuleOp",
    "ModulePass",
    "MovesCodes",
    "NamedPipeline",
    "Normalization",
    "OperandRole",
    "PassesRotation",
    "PassesScale",
    "Rewrite",
    "RowWise",
    "SSAValue",
    "Settings",
    "TensorOp",
    "Tokenizer",
    "Weight",
    "apply_patterns",
    "apply_rewrites",
    "assert_same_results",
    "at_op",
    "attr_def",
    "check_file",
    "concat",
    "declare",
    "decoder_config",
    "element_of",
    "encoder_config",
    "entry_of",
    "erase_unused",
    "from_array",
    "functions",
    "import_model",
    "irdl_op_definition",
    "llm",
    "loaded",
    "lowering",
    "module_path",
    "open_checkpoint",
    "operand_def",
    "opt_attr_def",
    "parse_module",
    "ports",
    "print_module",
    "qdq",
    "qnn",
    "read_tokenizer",
    "remark",
    "replace",
    "require",
    "result_def",
    "run_function",
    "run_pipeline",
    "shape_of",
    "stored",
    "stored_shapes",
    "users",
    "warn",
]
