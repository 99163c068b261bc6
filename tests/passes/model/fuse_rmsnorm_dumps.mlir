// The dumps are ONNX Runtime 1.32's, by its QNN provider's dump_json_qnn_graph, of
// weight * (x * (1 / sqrt(mean(x ** 2) + 1e-5))). They leave out the constants' values.

// RUN: npuc-opt %S/onnxruntime/float_norm.json --fuse-rmsnorm 2>&1 | filecheck %s --check-prefix=GUESS
// GUESS: warning: the graph leaves out the constants of 1 fused norm
// GUESS: qnn.rms_norm %x, %weight {qnn.name = "y_node", axes = [2], epsilon = 1.0e-06}

// RUN: npuc-opt %S/onnxruntime/quantized_norm.json --fuse-rmsnorm=epsilon=1e-5 -o %t.json
// RUN: npuc-opt %t.json | filecheck %s
// CHECK: func.func
// CHECK-NEXT: %weight_quantized = qnn.constant
// CHECK-NEXT: %y = qnn.rms_norm %x, %weight_quantized {{.*}}epsilon = 1.0e-05
// CHECK-NEXT: return %y

// The exponent's encoding shows that it is 3.
// RUN: npuc-opt %s --fuse-rmsnorm | filecheck %s --check-prefix=CUBE
// CUBE: qnn.power
!codes = !qdq.q<u16, scale 0.001, offset 0>
func.func @cube(%x: tensor<4x8x!codes>) -> tensor<4x8x!codes> {
  %three = qnn.constant : tensor<1x!qdq.q<u16, scale 4.5777e-05, offset 0>>
  %cube = qnn.power %x, %three : tensor<4x8x!codes>
  %mean = qnn.reduce_mean %cube {axes = [1], keep_dims = true} : tensor<4x1x!codes>
  %scale = qnn.rsqrt %mean : tensor<4x1x!codes>
  %y = qnn.mul %x, %scale : tensor<4x8x!codes>
  return %y : tensor<4x8x!codes>
}
