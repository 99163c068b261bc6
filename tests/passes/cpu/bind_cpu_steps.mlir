// RUN: npuc-opt %s --pipeline='place-on-cpu,bind-kv-cache{context=8 float-type=f16},specialize{prefill=4},bind-cpu-steps' | filecheck %s
// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=8},specialize{prefill=4},split-attention,bind-cpu-steps' | filecheck %s --check-prefix=SPLIT
// RUN: not npuc-opt %s --pipeline='place-on-cpu,bind-kv-cache{context=8 keys=rows},specialize{prefill=4},bind-cpu-steps' 2>&1 | filecheck %s --check-prefix=LAYOUT

// CHECK-NOT: step.mask
// CHECK-NOT: step.rope_table
// CHECK:     %cos = llm.embedding %{{.*}}, %positions
// CHECK:     %new_key.0 = cpu.cache_entries %{{.*}} {holds = "key"} : tensor<2x4x4xf16>
// CHECK:     %past_key.0 = step.cache_read @key.0 : tensor<2x4x8xf16>
// CHECK:     %mixed = cpu.attention %turned, %new_key.0, %new_value.0, %parents, %extent, %past_key.0, %past_value.0 {scale = 0.5}
// CHECK:     %mixed.wanted = cpu.wanted_rows %mixed, %wanted, %extent
// CHECK:     %joined = llm.reshape %mixed.wanted

// A step that uses the NPU too leaves the rotations and the wanted rows to the host.
// SPLIT:     step.rope_table
// SPLIT:     cpu.attention
// SPLIT-NOT: cpu.wanted_rows

// LAYOUT: the CPU's attention needs bind-kv-cache{keys=columns values=rows}
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x8xf32> {
  %cos, %sin = step.rope_table %positions {frequencies = [1.0, 0.01]} : tensor<?x2xf32>, tensor<?x2xf32>
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %x = llm.embedding %w, %tokens : tensor<?x8xf32>
  %q = llm.linear %x, %w : tensor<?x8xf32>
  %heads = llm.reshape %q : tensor<?x2x4xf32>
  %turned = llm.rope %heads, %cos, %sin : tensor<?x2x4xf32>
  %mixed = llm.attention %turned, %turned, %heads : tensor<?x2x4xf32>
  %joined = llm.reshape %mixed : tensor<?x8xf32>
  %logits = llm.linear %joined, %w : tensor<?x8xf32>
  func.return %logits : tensor<?x8xf32>
}
