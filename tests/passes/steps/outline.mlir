// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32},specialize{prefill=8,4 head-rows=2},outline' | filecheck %s

// CHECK-LABEL: func.func @prefill_8x32_0(
// CHECK-NEXT:  %table = llm.weight
// CHECK-NOT:   step.
// CHECK:       func.return %new_key.0, %new_value.0, %hidden

// The head is built for its batch, with its own copy of the weight that it shares.
// CHECK-LABEL: func.func @prefill_8x32_1(%wanted_rows: tensor<2x8xf32>) -> tensor<2x16xf32>
// CHECK:       %table = llm.weight

// CHECK-LABEL: func.func @prefill_8x32(
// CHECK-NEXT:  step.mask
// CHECK-NEXT:  step.rope_table
// CHECK-NEXT:  step.cache_read @key.0
// CHECK-NEXT:  step.cache_read @value.0
// CHECK-NEXT:  step.call @prefill_8x32_0(%tokens, %cos, %sin, %mask, %past_key.0, %past_value.0)
// CHECK-NEXT:  step.cache_write @key.0
// CHECK-NEXT:  step.cache_write @value.0
// CHECK-NEXT:  step.wanted_rows
// CHECK-NEXT:  %logits = step.call @prefill_8x32_1(%wanted_rows) {batch = 2} : tensor<?x16xf32>
// CHECK-NEXT:  func.return %logits

// The other step's head came out the same, so it is the same graph.
// CHECK-LABEL: func.func @prefill_4x32(
// CHECK:       step.call @prefill_8x32_1(
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x16xf32> {
  %cos, %sin = step.rope_table %positions {frequencies = [1.0, 0.1]} : tensor<?x2xf32>, tensor<?x2xf32>
  %table = llm.weight random(0, [16, 8]) : tensor<16x8xf32>
  %x = llm.embedding %table, %tokens : tensor<?x8xf32>
  %heads = llm.reshape %x : tensor<?x2x4xf32>
  %q = llm.rope %heads, %cos, %sin : tensor<?x2x4xf32>
  %mixed = llm.attention %q, %q, %heads : tensor<?x2x4xf32>
  %hidden = llm.reshape %mixed : tensor<?x8xf32>
  %normal = llm.rms_norm %hidden {epsilon = 1.0e-05} : tensor<?x8xf32>
  %logits = llm.linear %normal, %table : tensor<?x16xf32>
  func.return %logits : tensor<?x16xf32>
}
