// RUN: npuc-opt %s --check-results --pipeline='fuse-qkv' | filecheck %s

// Blocks are joined as they are, a missing bias is zeros, and another format stays apart.
// CHECK: llm.weight from_blocks(concat(0, to_blocks(random(1, [8, 8]), "q4_0"), to_blocks(random(2, [4, 8]), "q4_0")), "q4_0", 8) : tensor<12x8xf32>
// CHECK: llm.weight concat(0, full([8], 0.0), random(4, [4])) : tensor<12xf32>
// CHECK: %q.joined = llm.linear %x, %{{.*}}, %{{.*}} : tensor<4x12xf32> loc("attn")
// CHECK: %q = llm.slice %q.joined {axis = 1, start = 0, stop = 8} : tensor<4x8xf32> loc("attn.q")
// CHECK: %k = llm.slice %q.joined {axis = 1, start = 8, stop = 12} : tensor<4x4xf32> loc("attn.k")
// CHECK: %v = llm.linear %x, %wv
func.func @qkv(%x: tensor<4x8xf32>) -> (tensor<4x8xf32>, tensor<4x4xf32>, tensor<4x4xf32>) attributes {target = "cpu"} {
  %wq = llm.weight from_blocks(to_blocks(random(1, [8, 8]), "q4_0"), "q4_0", 8) : tensor<8x8xf32>
  %q = llm.linear %x, %wq : tensor<4x8xf32> loc("attn.q")
  %wk = llm.weight from_blocks(to_blocks(random(2, [4, 8]), "q4_0"), "q4_0", 8) : tensor<4x8xf32>
  %b = llm.weight random(4, [4]) : tensor<4xf32>
  %k = llm.linear %x, %wk, %b : tensor<4x4xf32> loc("attn.k")
  %wv = llm.weight random(3, [4, 8]) : tensor<4x8xf32>
  %v = llm.linear %x, %wv : tensor<4x4xf32> loc("attn.v")
  func.return %q, %k, %v : tensor<4x8xf32>, tensor<4x4xf32>, tensor<4x4xf32>
}
