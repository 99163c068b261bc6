// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32}' | filecheck %s
// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32 keys=rows values=columns float-type=f16}' | filecheck %s --check-prefix=OTHER
// RUN: not npuc-opt %s --pipeline='bind-kv-cache{context=65}' 2>&1 | filecheck %s --check-prefix=WINDOW

!wide = !qdq.q<u16, scale 0.001, offset -32768>
!narrow = !qdq.q<u8, scale 0.25, offset -128>

// CHECK:      step.cache @key.0 {layer = 0, holds = "key", token_axis = 2} : tensor<1x4x32x!qdq.q<u8, scale 0.25, offset -128>>
// CHECK-NEXT: step.cache @value.0 {layer = 0, holds = "value", token_axis = 1} : tensor<1x32x4x!qdq.q<u8, scale 0.25, offset -128>>
// CHECK-NEXT: step.cache @key.1 {{.*}} : tensor<1x4x32xf32>
// OTHER:      step.cache @key.1 {layer = 1, holds = "key", token_axis = 1} : tensor<1x32x4xf16>
// OTHER-NEXT: step.cache @value.1 {layer = 1, holds = "value", token_axis = 2} : tensor<1x4x32xf16>
// WINDOW:     error: the import holds for at most 64 tokens
// WINDOW:     use --context 64 or less
builtin.module attributes {llm.model = {sliding_window = 64}} {
  // A float function rounds its entries into the cache that the quantized one has typed.
  // CHECK-LABEL: @float
  // CHECK-NEXT: %mask = step.mask : tensor<?x?xf32>
  // CHECK-NEXT: qdq.quantize %kv
  // CHECK-NEXT: %new_key.0 = llm.transpose {{.*}} {order = [1, 2, 0]}
  // CHECK-NEXT: step.cache_write @key.0(%new_key.0)
  // CHECK-NEXT: %past_key.0 = step.cache_read @key.0 : tensor<1x4x?x!qdq.q<u8
  // CHECK:      %a = llm.cached_attention %q, %new_key.0, %new_value.0, %mask, %past_key.0, %past_value.0 {layer = 0, scale = 0.3, key_axis = 2, value_axis = 1}
  func.func @float(%q: tensor<?x2x4xf32>, %kv: tensor<?x1x4xf32>) -> tensor<?x2x4xf32> {
    %a = llm.attention %q, %kv, %kv {layer = 0, scale = 0.3} : tensor<?x2x4xf32>
    %other = llm.neg %kv : tensor<?x1x4xf32>
    %b = llm.attention %a, %other, %kv : tensor<?x2x4xf32>
    func.return %b : tensor<?x2x4xf32>
  }

  // CHECK-LABEL: @quantized
  // CHECK-NEXT: step.mask : tensor<?x?x!qdq.q<u16, scale 0.015625, offset -65535>>
  // CHECK-NEXT: llm.transpose %kv
  func.func @quantized(%q: tensor<?x2x4x!wide>, %kv: tensor<?x1x4x!narrow>) -> tensor<?x2x4x!wide> {
    %a = llm.attention %q, %kv, %kv : tensor<?x2x4x!wide>
    func.return %a : tensor<?x2x4x!wide>
  }

  // CHECK-LABEL: @fixed_rows
  // CHECK-NEXT: llm.attention
  func.func @fixed_rows(%q: tensor<8x2x4xf32>) -> tensor<8x2x4xf32> {
    %a = llm.attention %q, %q, %q : tensor<8x2x4xf32>
    func.return %a : tensor<8x2x4xf32>
  }
}
