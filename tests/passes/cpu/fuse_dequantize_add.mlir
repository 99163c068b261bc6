// RUN: npuc-opt %s --check-results --verify-diagnostics --pipeline='fuse-dequantize-add' | filecheck %s
// RUN: npuc-opt %s --pipeline='fuse-dequantize-add,place-on-cpu,lower-to-cpu' | filecheck %s --check-prefix=CPU
// RUN: npuc-opt %s --check-results --pipeline='fuse-dequantize-add,lower-to-qnn' | filecheck %s --check-prefix=NPU

!codes = !qdq.q<u16, scale 0.001, offset -32768>

// CHECK-LABEL: @bias
// CHECK-NOT:   qdq.dequantize %
// CHECK:       %y = qdq.dequantize_add %x, %b : tensor<4x8xf32>
// CPU:         %y = cpu.dequantize_add %x, %b : tensor<4x8xf32>
// NPU-LABEL:   @bias
// NPU:         qnn.dequantize
// NPU:         qnn.{{.*}}add
// NPU:         func.return
func.func @bias(%x: tensor<4x8x!codes>) -> tensor<4x8xf32> {
  %real = qdq.dequantize %x : tensor<4x8xf32>
  %b = llm.weight random(1, [8]) : tensor<8xf32>
  %y = llm.add %b, %real : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @declined
// CHECK-NOT:   dequantize_add
func.func @declined(%x: tensor<4x8x!codes>, %b: tensor<8xf32>) -> tensor<4x8xf32> {
  %real = qdq.dequantize %x : tensor<4x8xf32>
  // expected-remark@+1 {{not fused: %real has another user}}
  %y = llm.add %real, %b : tensor<4x8xf32>
  // expected-remark@+1 {{not fused: the other operand is not a bias along the last axis}}
  %z = llm.add %real, %y : tensor<4x8xf32>
  func.return %z : tensor<4x8xf32>
}
