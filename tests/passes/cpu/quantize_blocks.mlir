// RUN: npuc-opt %s --pipeline='quantize-blocks' | filecheck %s --check-prefixes=CHECK,DEFAULT
// RUN: npuc-opt %s --pipeline='quantize-blocks{format=q4_0}' | filecheck %s --check-prefixes=CHECK,FOUR

// The embedding and the head keep 8 bits. Blocks change only if another format is asked for.
// CHECK:   %table = llm.weight from_blocks(to_blocks(random(1, [16, 40]), "q8_0"), "q8_0", 40)
// DEFAULT: %w = llm.weight from_blocks(to_blocks(random(2, [40, 40]), "q8_0"), "q8_0", 40)
// FOUR:    %w = llm.weight from_blocks(to_blocks(random(2, [40, 40]), "q4_0"), "q4_0", 40)
// DEFAULT: %held = llm.weight from_blocks(to_blocks(random(3, [40, 40]), "q8_0"), "q8_0", 40)
// FOUR:    %held = llm.weight from_blocks(to_blocks(from_blocks({{.*}}), "q4_0"), "q4_0", 40)
// CHECK:   %head = llm.weight from_blocks(to_blocks(random(4, [16, 40]), "q8_0"), "q8_0", 40)
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x16xf32> attributes {target = "cpu"} {
  %table = llm.weight random(1, [16, 40]) : tensor<16x40xf32>
  %x = llm.embedding %table, %tokens : tensor<?x40xf32>
  %w = llm.weight random(2, [40, 40]) : tensor<40x40xf32>
  %y = llm.linear %x, %w : tensor<?x40xf32>
  %held = llm.weight from_blocks(to_blocks(random(3, [40, 40]), "q8_0"), "q8_0", 40) : tensor<40x40xf32>
  %z = llm.linear %y, %held : tensor<?x40xf32>
  %head = llm.weight random(4, [16, 40]) : tensor<16x40xf32>
  %logits = llm.linear %z, %head : tensor<?x16xf32>
  func.return %logits : tensor<?x16xf32>
}

// CHECK: @on_the_npu
// CHECK: %w = llm.weight random(2, [8, 8])
func.func @on_the_npu(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = llm.weight random(2, [8, 8]) : tensor<8x8xf32>
  %y = llm.linear %x, %w : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
