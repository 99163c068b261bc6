// RUN: npuc-opt %s --check-results --verify-diagnostics --pipeline='fuse-gelu' | filecheck %s

// CHECK-LABEL: @mlp
// CHECK: %[[Y:.*]] = cpu.matmul_activation %blocks, %w, %bias {function = "gelu"} : tensor<4x40x!cpu.blocks>
// CHECK-NEXT: cpu.matmul %[[Y]], %down
func.func @mlp(%x: tensor<4x8xf32>) -> tensor<4x8xf32> attributes {target = "cpu"} {
  %w = llm.weight from_blocks(to_blocks(random(1, [40, 8]), "q8_0"), "q8_0", 8) : tensor<40x8xf32>
  %down = llm.weight from_blocks(to_blocks(random(2, [8, 40]), "q8_0"), "q8_0", 40) : tensor<8x40xf32>
  %bias = llm.weight random(3, [40]) : tensor<40xf32>
  %blocks = cpu.quantize_rows %x : tensor<4x8x!cpu.blocks>
  %up = cpu.matmul %blocks, %w, %bias : tensor<4x40xf32>
  %active = cpu.activation %up {function = "gelu"} : tensor<4x40xf32>
  %rounded = cpu.quantize_rows %active : tensor<4x40x!cpu.blocks>
  %y = cpu.matmul %rounded, %down : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @other_function
// CHECK: cpu.activation
func.func @other_function(%x: tensor<4x8xf32>) -> tensor<4x8xf32> attributes {target = "cpu"} {
  %w = llm.weight from_blocks(to_blocks(random(1, [8, 8]), "q8_0"), "q8_0", 8) : tensor<8x8xf32>
  %blocks = cpu.quantize_rows %x : tensor<4x8x!cpu.blocks>
  %up = cpu.matmul %blocks, %w : tensor<4x8xf32>
  %active = cpu.activation %up {function = "sigmoid"} : tensor<4x8xf32>
  // expected-remark@+1 {{not fused: the function is not a GELU}}
  %rounded = cpu.quantize_rows %active : tensor<4x8x!cpu.blocks>
  %y = cpu.matmul %rounded, %w : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
