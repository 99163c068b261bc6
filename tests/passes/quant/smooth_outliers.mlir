// RUN: npuc-opt %s --pipeline=smooth-outliers --check-results 2>&1 | filecheck %s

// CHECK: smooth-outliers uses seeded random inputs
func.func @mlp(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  // CHECK: %gate = llm.weight random(0, [4, 8])
  %gate = llm.weight random(0, [4, 8]) : tensor<4x8xf32>
  // The second channel is a thousand times the others, and is scaled down.
  // CHECK-NEXT: %up = llm.weight mul(mul({{.*}}], [0.0{{[0-9]+}}], [
  %up = llm.weight mul(random(1, [4, 8]), [[1.0], [1000.0], [1.0], [1.0]]) : tensor<4x8xf32>
  // CHECK-NEXT: %down = llm.weight mul(mul(
  %down = llm.weight mul(random(2, [8, 4]), [1.0, 0.001, 1.0, 1.0]) : tensor<8x4xf32>
  %g = llm.linear %x, %gate : tensor<?x4xf32>
  %u = llm.linear %x, %up : tensor<?x4xf32>
  %h = llm.swiglu %g, %u : tensor<?x4xf32>
  %y = llm.linear %h, %down : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}
