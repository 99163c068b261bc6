// RUN: npuc-opt %s --pipeline=quantize | filecheck %s
// RUN: npuc-opt %s --pipeline='quantize{kv-bits=16}' | filecheck %s --check-prefix=WIDE

// WIDE-LABEL: @attention
// WIDE-NOT: qdq.convert
// WIDE-LABEL: @projections

// CHECK-LABEL: @attention(%x: tensor<?x1x2x!qdq.q<u16, scale 0.001, offset 0>>)
func.func @attention(%x: tensor<?x1x2xf32>) -> tensor<?x1x2xf32> attributes {range.0 = [0.0, 65.535]} {
  // CHECK-NEXT: %k = llm.neg %x : tensor<?x1x2x!qdq.q<u16, scale 0.001, offset -32768>>
  // CHECK-NEXT: %k.narrow = qdq.convert %k : tensor<?x1x2x!qdq.q<u8, scale 0.1, offset -128>>
  %k = llm.neg %x {range = [-32.767, 0.0], range8 = [-12.7, 0.0]} : tensor<?x1x2xf32>
  // CHECK-NEXT: llm.attention %x, %k.narrow, %k.narrow {scores = !qdq.q<u16, scale 0.002, offset 0>}
  %y = llm.attention %x, %k, %k {range = [-1.0, 1.0], scores_range = [0.0, 131.07]} : tensor<?x1x2xf32>
  func.return %y : tensor<?x1x2xf32>
}

// CHECK-LABEL: @projections
func.func @projections(%x: tensor<?x32xf32>) -> tensor<?x2xf32> attributes {range.0 = [-4.0, 4.0]} {
  // CHECK: tensor<32x32x!qdq.q<s8, axis 0, blocks 2,
  %w0 = llm.weight random(0, [32, 32]) : tensor<32x32xf32>
  // CHECK-NEXT: tensor<32x!qdq.q<s32, axis 0,
  %small = llm.weight random(1, [32]) : tensor<32xf32>
  %a = llm.linear %x, %w0, %small {precision = "w4a16-b16", range = [-30.0, 30.0]} : tensor<?x32xf32>
  %w1 = llm.weight random(2, [32, 32]) : tensor<32x32xf32>
  // CHECK: %a.narrow = qdq.convert %a : tensor<?x32x!qdq.q<u8,
  // CHECK: %b = llm.linear %a.narrow, %w1 : tensor<?x32x!qdq.q<u8,
  // CHECK-NEXT: %b.wide = qdq.convert %b : tensor<?x32x!qdq.q<u16,
  %b = llm.linear %a, %w1 {precision = "w8a8", range = [-200.0, 200.0]} : tensor<?x32xf32>
  %w2 = llm.weight random(3, [2, 32], 1.0e-06) : tensor<2x32xf32>
  // This bias would overflow 32 bits in the units of the sums, so it is added afterwards.
  %large = llm.weight [500.0, -500.0] : tensor<2xf32>
  // CHECK: %c.product = llm.linear %b.wide, %w2 :
  // CHECK-NEXT: %c = llm.add %c.product, %large :
  %c = llm.linear %b, %w2, %large {range = [-600.0, 600.0]} : tensor<?x2xf32>
  func.return %c : tensor<?x2xf32>
}
