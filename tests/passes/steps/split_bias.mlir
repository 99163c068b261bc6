// RUN: npuc-opt %s --check-results --pipeline='split-bias' | filecheck %s

// Only the projections that feed attention lose their bias.
// CHECK:      %q.unbiased = llm.linear %x, %w : tensor<4x8xf32>
// CHECK-NEXT: %q = llm.add %q.unbiased, %b {target = "cpu", why = "{{.*}}"}
// CHECK-NEXT: %heads = llm.reshape %q :
// CHECK:      %y = llm.linear %joined, %w, %b
func.func @layer(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %b = llm.weight random(2, [8]) : tensor<8xf32>
  %q = llm.linear %x, %w, %b : tensor<4x8xf32>
  %heads = llm.reshape %q : tensor<4x2x4xf32>
  %mixed = llm.attention %heads, %heads, %heads : tensor<4x2x4xf32>
  %joined = llm.reshape %mixed : tensor<4x8xf32>
  %y = llm.linear %joined, %w, %b : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
