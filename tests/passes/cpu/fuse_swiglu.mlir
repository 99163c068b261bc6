// RUN: npuc-opt %s --check-results --verify-diagnostics --pipeline='fuse-swiglu' | filecheck %s

// CHECK-LABEL: @fused
// CHECK-NOT:   llm.linear
// CHECK:       %y = cpu.matmul_swiglu %x, %wg, %wu : tensor<4x16xf32>
func.func @fused(%x: tensor<4x8xf32>) -> tensor<4x16xf32> attributes {target = "cpu"} {
  %wg = llm.weight random(1, [16, 8]) : tensor<16x8xf32>
  %wu = llm.weight random(2, [16, 8]) : tensor<16x8xf32>
  %gate = llm.linear %x, %wg : tensor<4x16xf32>
  %up = llm.linear %x, %wu : tensor<4x16xf32>
  %y = llm.swiglu %gate, %up : tensor<4x16xf32>
  func.return %y : tensor<4x16xf32>
}

// CHECK-LABEL: @declined
// CHECK-NOT:   cpu.
func.func @declined(%x: tensor<4x8xf32>, %b: tensor<16xf32>) -> (tensor<4x16xf32>, tensor<4x16xf32>) attributes {target = "cpu"} {
  %wg = llm.weight random(1, [16, 8]) : tensor<16x8xf32>
  %wu = llm.weight from_blocks(to_blocks(random(2, [16, 8]), "q8_0"), "q8_0", 8) : tensor<16x8xf32>
  %gate = llm.linear %x, %wg : tensor<4x16xf32>
  %up = llm.linear %x, %wu : tensor<4x16xf32>
  %biased = llm.linear %x, %wg, %b : tensor<4x16xf32>
  // expected-remark@+1 {{not fused: the weights have different formats}}
  %y = llm.swiglu %gate, %up : tensor<4x16xf32>
  // expected-remark@+1 {{not fused: a projection has a bias}}
  %z = llm.swiglu %gate, %biased : tensor<4x16xf32>
  func.return %y, %z : tensor<4x16xf32>, tensor<4x16xf32>
}
