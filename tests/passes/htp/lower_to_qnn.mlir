// RUN: npuc-opt %s --split-input-file --verify-diagnostics --pipeline='lower-to-qnn' | filecheck %s

// A linear layer is a convolution, under the function's own signature.
// CHECK-LABEL: func.func @linear(%x: tensor<4x8xf32>) -> tensor<4x16xf32>
// CHECK:       qnn.reshape %x : tensor<1x1x4x8xf32>
// CHECK:       %y.weight = qnn.constant {{.*}} : tensor<1x1x8x16xf32>
// CHECK:       %y = qnn.conv2d {{.*}} : tensor<1x1x4x16xf32>
// CHECK-NOT:   llm.
func.func @linear(%x: tensor<4x8xf32>) -> tensor<4x16xf32> {
  %w = llm.weight random(1, [16, 8]) : tensor<16x8xf32>
  %y = llm.linear %x, %w : tensor<4x16xf32>
  func.return %y : tensor<4x16xf32>
}

// -----

// Many rows are folded into the NPU's tiles, and a norm over them is cut in two.
// CHECK-LABEL: func.func @norm
// CHECK:       %y.p0 = qnn.rms_norm {{.*}} : tensor<1x16x4x8xf32>
// CHECK:       %y.p1 = qnn.rms_norm {{.*}} : tensor<1x16x4x8xf32>
// CHECK:       %y = qnn.concat %y.p0, %y.p1
func.func @norm(%x: tensor<128x8xf32>) -> tensor<128x8xf32> {
  %y = llm.rms_norm %x {epsilon = 1.0e-05} : tensor<128x8xf32>
  func.return %y : tensor<128x8xf32>
}

// -----

// qnn ops that are already there stay, among the new ones.
// CHECK-LABEL: func.func @mixed
// CHECK:       %a = qnn.neg
// CHECK:       %b = qnn.tanh
// CHECK:       %c = qnn.exp
func.func @mixed(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %a = llm.neg %x : tensor<2x4xf32>
  %b = qnn.tanh %a : tensor<2x4xf32>
  %c = llm.exp %b : tensor<2x4xf32>
  func.return %c : tensor<2x4xf32>
}

// -----

// CPU functions and those with open rows are left alone.
// CHECK-LABEL: func.func @on_cpu
// CHECK:       llm.neg
// CHECK-LABEL: func.func @open
// CHECK:       llm.neg
func.func @on_cpu(%x: tensor<2xf32>) -> tensor<2xf32> attributes {target = "cpu"} {
  %y = llm.neg %x : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
func.func @open(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = llm.neg %x : tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// -----

// Every op that has no lowering is listed.
!q = !qdq.q<u16, scale 0.001, offset -32768>
func.func @unlowerable(%x: tensor<4x2x8x!q>) -> tensor<4x2x8x!q> {
  // expected-error@+1 {{has no type for its scores}}
  %a = llm.attention %x, %x, %x : tensor<4x2x8x!q>
  // expected-error@+1 {{its scale is not positive}}
  %b = llm.attention %a, %x, %x {scale = -1.0, scores = !q} : tensor<4x2x8x!q>
  func.return %b : tensor<4x2x8x!q>
}

// -----

func.func @bfloat(%x: tensor<4xbf16>) -> tensor<4xbf16> {
  // expected-error@+1 {{does not lower bfloat16}}
  %y = llm.neg %x : tensor<4xbf16>
  func.return %y : tensor<4xbf16>
}
