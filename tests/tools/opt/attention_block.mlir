// A block as a person writes it. test_through_text.py also compiles it for the NPU.
// RUN: npuc-opt %s --pipeline='expand-ops, fuse-rmsnorm, name-tensors' --check-results | filecheck %s

// CHECK: llm.rms_norm
// CHECK: llm.attention
!rows = tensor<?x32xf32>
!square = tensor<32x32xf32>

func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x64xf32> {
  %table = llm.weight random(1, [64, 32]) : tensor<64x32xf32>
  %x = llm.embedding %table, %tokens : !rows

  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = -1} : tensor<?x1xf32>
  %root = llm.sqrt %mean : tensor<?x1xf32>
  %normal = llm.div %x, %root : !rows

  %wq = llm.weight random(2, [32, 32], 0.18) : !square
  %wk = llm.weight random(3, [16, 32], 0.18) : tensor<16x32xf32>
  %wv = llm.weight random(4, [16, 32], 0.18) : tensor<16x32xf32>
  %q = llm.linear %normal, %wq : !rows
  %k = llm.linear %normal, %wk : tensor<?x16xf32>
  %v = llm.linear %normal, %wv : tensor<?x16xf32>
  %q.heads = llm.reshape %q : tensor<?x4x8xf32>
  %k.heads = llm.reshape %k : tensor<?x2x8xf32>
  %v.heads = llm.reshape %v : tensor<?x2x8xf32>

  %cos, %sin = step.rope_table %positions {frequencies = [1.0, 0.1, 0.01, 1e-3]}
      : tensor<?x4xf32>, tensor<?x4xf32>
  %query = llm.rope %q.heads, %cos, %sin : tensor<?x4x8xf32>
  %key = llm.rope %k.heads, %cos, %sin : tensor<?x2x8xf32>
  %mixed = llm.attention %query, %key, %v.heads : tensor<?x4x8xf32>

  %joined = llm.reshape %mixed : !rows
  %wo = llm.weight random(5, [32, 32], 0.18) : !square
  %out = llm.linear %joined, %wo : !rows
  %y = llm.add %x, %out : !rows
  %logits = llm.linear %y, %table : tensor<?x64xf32>
  return %logits : tensor<?x64xf32>
}
