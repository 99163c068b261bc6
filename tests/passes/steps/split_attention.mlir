// RUN: npuc-opt %s --check-results --pipeline='split-attention' | filecheck %s

// The second layer's norm starts a graph of its own.
// CHECK: %q0 = llm.linear %x, %w {part = 0}
// CHECK: %h0 = llm.reshape %q0 {target = "cpu", why = "it lies between the projections and attention on the CPU"}
// CHECK: %a0 = llm.attention %h0, %h0, %h0 {target = "cpu", why = "attention is to run on the CPU"}
// CHECK: %o0 = llm.linear %j0, %w {part = 1}
// CHECK: %n1 = llm.rms_norm %o0 {epsilon = {{.*}}, part = 2}
// CHECK: %q1 = llm.linear %n1, %w {part = 2}
// CHECK: %j1 = llm.reshape %a1 {part = 3}
func.func @layers(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %q0 = llm.linear %x, %w : tensor<4x8xf32>
  %h0 = llm.reshape %q0 : tensor<4x2x4xf32>
  %a0 = llm.attention %h0, %h0, %h0 : tensor<4x2x4xf32>
  %j0 = llm.reshape %a0 : tensor<4x8xf32>
  %o0 = llm.linear %j0, %w : tensor<4x8xf32>
  %n1 = llm.rms_norm %o0 {epsilon = 1.0e-05} : tensor<4x8xf32>
  %q1 = llm.linear %n1, %w : tensor<4x8xf32>
  %h1 = llm.reshape %q1 : tensor<4x2x4xf32>
  %a1 = llm.attention %h1, %h1, %h1 : tensor<4x2x4xf32>
  %j1 = llm.reshape %a1 : tensor<4x8xf32>
  func.return %j1 : tensor<4x8xf32>
}
