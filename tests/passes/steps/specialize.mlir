// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32},specialize{prefill=8,8x8 decode=1 head-rows=1}' | filecheck %s
// RUN: npuc-opt %s --pipeline=specialize | filecheck %s --check-prefix=ALONE
// RUN: not npuc-opt %s --pipeline='bind-kv-cache{context=32},specialize{prefill=8x64}' 2>&1 | filecheck %s --check-prefix=LONG
// RUN: not npuc-opt %s --pipeline='specialize{prefill=8x64}' 2>&1 | filecheck %s --check-prefix=UNBOUND
// RUN: not npuc-opt %s --pipeline='specialize{function=forwrad}' 2>&1 | filecheck %s --check-prefix=NAME

// CHECK-NOT:   @forward
// CHECK-LABEL: @prefill_8x32(%tokens: tensor<8xi32>, %positions: tensor<8xi32>) -> tensor<?x16xf32>
// CHECK-SAME:  step.variant = {kind = "prefill", rows = 8{{.*}}, context = 32
// CHECK-NEXT:  step.mask : tensor<8x32xf32>
// CHECK:       step.cache_read @key.0 : tensor<2x4x24xf32>
// CHECK:       %wanted_rows = step.wanted_rows %hidden {batch = 1} : tensor<?x8xf32>
// CHECK-NEXT:  llm.rms_norm %wanted_rows

// A first chunk reads no cache, but still fills it.
// CHECK-LABEL: @prefill_8x8
// CHECK-NOT:   step.cache_read
// CHECK:       step.cache_write @value.0
// CHECK-NEXT:  llm.cached_attention %q, %new_key.0, %new_value.0, %mask {

// CHECK-LABEL: @decode_1x32({{.*}}) -> tensor<1x16xf32>
// CHECK:       step.cache_read @value.0 : tensor<2x31x4xf32>
// CHECK-NOT:   step.wanted_rows
// CHECK-NOT:   @forward

// ALONE:   @prefill_128x128
// ALONE:   @decode_1x1
// LONG:    error: a context of 64 is more than the cache's 32 tokens
// UNBOUND: help: run bind-kv-cache before specialize
// NAME:    did you mean 'forward'?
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
