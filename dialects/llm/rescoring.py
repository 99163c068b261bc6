"""Scoring the likeliest tokens again, after a coarse LM head."""

import numpy as np
from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def

from npuc.dialects.interfaces.structure import RowWise
from npuc.ir.arrays import Array
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, describe, shape_of


@irdl_op_definition
class RescoreOp(RowWise):
    """Adds input · table[token] to the logit of the best token in each of so many `lanes`.

    Token t is in lane t modulo `lanes`, and of equals the first is the best. With the table holding
    what rounding took from the LM head's weight, the likely tokens get their exact logits, and only
    their rows of the table are read.

    ```mlir
    %y = llm.rescore %logits, %x, %table {lanes = 64} : tensor<?x49152xf32>
    ```
    """

    name = "llm.rescore"
    logits = operand_def()
    input = operand_def()
    table = operand_def()
    lanes = attr_def(IntegerAttr)

    def result_shape(self) -> Shape:
        logits, x, table = map(shape_of, self.operands)
        require(
            len(logits) == len(x) == 2 and logits[0] == x[0] and table == (logits[1], x[1]),
            "it takes [rows, tokens], [rows, width] and [tokens, width], not "
            f"{describe(logits)}, {describe(x)} and {describe(table)}",
        )
        lanes = self.option("lanes")
        require(lanes > 0 and logits[1] % lanes == 0, f"lanes must divide the {logits[1]} tokens")
        return logits

    def evaluate(self, *inputs: Array) -> Array:
        (logits, x, table), lanes = inputs, self.option("lanes")
        best = logits.reshape(len(x), -1, lanes).argmax(axis=1) * lanes + np.arange(lanes)
        result = logits.copy()
        result[np.arange(len(x))[:, None], best] += np.einsum("rlw,rw->rl", table[best], x)
        return result
