// MLIR's own tools print this way, with the locations last.
// RUN: npuc-opt %s | filecheck %s
// CHECK: llm.rms_norm %arg0 {epsilon = 1.0e-05} : tensor<4x8xf32> loc("model.norm")
#loc2 = loc("layer.mlir":1:14)
module {
  func.func @f(%arg0: tensor<4x8xf32> loc("layer.mlir":1:14)) -> tensor<4x8xf32> {
    %0 = "llm.rms_norm"(%arg0) {epsilon = 1.000000e-05 : f64} : (tensor<4x8xf32>) -> tensor<4x8xf32> loc(#loc3)
    return %0 : tensor<4x8xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
#loc = loc(unknown)
#loc3 = loc("model.norm")
