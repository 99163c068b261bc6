// RUN: npuc-opt %s --pipeline=decompose-rmsnorm --verify-diagnostics --check-results | filecheck %s
// RUN: npuc-opt %s --pipeline=decompose-rmsnorm,fuse-rmsnorm | filecheck %s --check-prefix=BACK

// CHECK-LABEL: @narrow
// CHECK-NEXT: %y.wide = llm.cast %x : tensor<?x8xf32> loc("model.norm")
// CHECK-NEXT: %y.square = llm.mul %y.wide, %y.wide
// CHECK-NEXT: %y.mean = llm.mean %y.square {axis = -1}
// CHECK-NEXT: %y.epsilon = llm.weight 1.0e-05
// CHECK-NEXT: %y.sum = llm.add %y.mean, %y.epsilon
// CHECK-NEXT: %y.scale = llm.rsqrt %y.sum
// CHECK-NEXT: %y.normal = llm.mul %y.wide, %y.scale
// CHECK-NEXT: %y.weighted = llm.mul %y.normal, %w
// CHECK-NEXT: %y = llm.cast %y.weighted : tensor<?x8xf16> loc("model.norm")
// BACK-LABEL: @narrow
// BACK-NEXT: %y = llm.rms_norm %x, %w {epsilon = 1.0e-05} : tensor<?x8xf16> loc("model.norm")
// BACK-NEXT: return
func.func @narrow(%x: tensor<?x8xf16>, %w: tensor<8xf16>) -> tensor<?x8xf16> {
  %y = llm.rms_norm %x, %w {epsilon = 1e-5} : tensor<?x8xf16> loc("model.norm")
  return %y : tensor<?x8xf16>
}

!codes = tensor<4x8x!qdq.q<u16, scale 0.001, offset -32768>>

// CHECK-LABEL: @quantized
// CHECK-NEXT: llm.rms_norm
func.func @quantized(%x: !codes) -> !codes {
  // expected-remark@+1 {{not decomposed: its activations are not floats}}
  %y = llm.rms_norm %x {epsilon = 1e-5} : !codes
  return %y : !codes
}
