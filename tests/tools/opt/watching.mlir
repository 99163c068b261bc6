// RUN: npuc-opt %s -p decompose-rmsnorm,dce,fuse-rmsnorm --print-ir-before=dce --print-ir-after fuse-rmsnorm \
// RUN:   -o %t 2>&1 | filecheck %s --check-prefix=AROUND
// AROUND-NOT: decompose-rmsnorm
// AROUND: IR Dump Before dce
// AROUND: llm.rsqrt
// AROUND-NOT: After dce
// AROUND: IR Dump After fuse-rmsnorm
// AROUND: llm.rms_norm

// RUN: npuc-opt %s -dce -decompose-rmsnorm -mlir-print-ir-after-change -o %t 2>&1 \
// RUN:   | filecheck %s --check-prefix=CHANGE
// CHANGE-NOT: After dce
// CHANGE: IR Dump After decompose-rmsnorm
// CHANGE: func.func @norm

// RUN: npuc-opt %s --decompose-rmsnorm --print-ir-diff -o %t 2>&1 | filecheck %s --check-prefix=DIFF
// DIFF-NOT: builtin.module
// DIFF: - %y = llm.rms_norm
// DIFF-NEXT: + %y.square = llm.mul

// RUN: npuc-opt %s --pass-pipeline='builtin.module(decompose-rmsnorm, fuse-rmsnorm)' --timing -o %t 2>&1 \
// RUN:   | filecheck %s --check-prefix=TIME
// TIME: pass seconds ops change
// TIME-NEXT: decompose-rmsnorm {{[0-9.]+}} 8 +2 llm.mul, +1 llm.add
// TIME-NEXT: fuse-rmsnorm {{[0-9.]+}} 3 -2 llm.mul
// TIME-NEXT: total

// RUN: npuc-opt --list-passes | filecheck %s --check-prefix=LIST
// LIST: bind-kv-cache
// LIST: context=<integer> (default: 1024)
// LIST: compile [a pipeline]

// RUN: npuc-opt --fuse-rmsnorm=epsilon=1e-5 --print-pipeline | filecheck %s --check-prefix=SPELLED
// SPELLED: fuse-rmsnorm{epsilon=1e-05}

// RUN: not npuc-opt %s --print-ir-afer=dce 2>&1 | filecheck %s --check-prefix=FLAG
// FLAG: did you mean '--print-ir-after'?

// RUN: not npuc-opt %s --dce --print-ir-after=dec 2>&1 | filecheck %s --check-prefix=WATCHED
// WATCHED: 'dec': it is not in the pipeline

// RUN: npuc-opt %s --print-debuginfo | filecheck %s --check-prefix=PLACE
// PLACE: llm.rms_norm {{.*}}watching.mlir":46:3)

func.func @norm(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = llm.rms_norm %x {epsilon = 1e-5} : tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
