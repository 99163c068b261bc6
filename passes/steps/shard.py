"""`shard`: cuts a model into context binaries that the NPU can hold."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.step.variants import BINARY, target_of
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_attribute
from npuc.passes.steps.shard_cuts import cut
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES, shard_limit, size_by_type


@dataclass(frozen=True)
class ShardPass(ModulePass):
    """Cuts the NPU's ops into the fewest, evenest shards whose weights fit `max-size`.

    Each op gets the number of its `binary`, and `outline` then makes a graph for each. The tensor
    at a seam is one value with one quantized type, so both sides agree on it. An embedding or an
    LM head that is too large by itself is split by its outputs. Run it before `specialize`, so that
    every step is cut alike and a binary's graphs share their weights. A model that fits is left as
    it is. Without `max-size`, shards are as large as Qualcomm's compiler can build in so many
    `gigabytes` of the host's memory, given that each binary will hold so many `graphs`.

    ```mlir
    %a = llm.linear %x, %first {binary = 0} : tensor<?x8xf32>
    %b = llm.linear %a, %second {binary = 1} : tensor<?x8xf32>
    ```
    """

    name = "shard"

    max_size: str | None = None
    graphs: int = 2
    gigabytes: int = USUAL_GIGABYTES

    def __post_init__(self) -> None:
        shard_limit(self.max_size, self.graphs)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        limit = shard_limit(self.max_size, self.graphs, self.gigabytes)
        for function in functions(op):
            if target_of(function) != "npu":
                continue
            shards = cut(function, limit, size_by_type)
            for number, shard in enumerate(shards):
                for each in shard.ops:
                    each.attributes.pop(BINARY, None)
                    if len(shards) > 1:
                        each.attributes[BINARY] = to_attribute(number)
