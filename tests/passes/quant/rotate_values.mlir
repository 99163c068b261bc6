// RUN: npuc-opt %s --pipeline=rotate-values --check-results | filecheck %s

func.func @block(%x: tensor<?x8xf32>, %q: tensor<?x4x4xf32>, %k: tensor<?x2x4xf32>) -> tensor<?x8xf32> {
  // CHECK: %wv = llm.weight rotate(random(0, [8, 8]), 0, 4, 1)
  %wv = llm.weight random(0, [8, 8]) : tensor<8x8xf32>
  %flat = llm.linear %x, %wv : tensor<?x8xf32>
  %v = llm.reshape %flat : tensor<?x2x4xf32>
  %mixed = llm.attention %q, %k, %v : tensor<?x4x4xf32>
  %joined = llm.reshape %mixed : tensor<?x16xf32>
  // CHECK: %wo = llm.weight rotate(random(1, [8, 16]), 1, 4, 1)
  %wo = llm.weight random(1, [8, 16]) : tensor<8x16xf32>
  %y = llm.linear %joined, %wo : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}
