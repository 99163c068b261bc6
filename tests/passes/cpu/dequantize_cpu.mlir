// RUN: npuc-opt %s --check-results --pipeline='dequantize-cpu' | filecheck %s

!wide = !qdq.q<u16, scale 0.001, offset -32768>
!narrow = !qdq.q<u8, scale 0.25, offset -128>

// The conversion in the middle goes, and the result is rounded once.
// CHECK:      %x.real = qdq.dequantize %x : tensor<4x2xf32>
// CHECK-NEXT: %w = llm.weight from_blocks(blob("{{.*}}"), "q8_0", 2) : tensor<2x2xf32>
// CHECK-NEXT: %y = llm.linear %x.real, %w : tensor<4x2xf32>
// CHECK-NEXT: %z = llm.add %y, %x.real : tensor<4x2xf32>
// CHECK-NEXT: %z.stored = qdq.quantize %z : tensor<4x2x!qdq.q<u8, scale 0.25, offset -128>>
// CHECK-NEXT: func.return %z.stored
func.func @f(%x: tensor<4x2x!wide>) -> tensor<4x2x!narrow> attributes {target = "cpu"} {
  %w = llm.weight values("int8", [[100, -3], [7, 50]]) : tensor<2x2x!qdq.q<s8, axis 0, scales [0.01, 0.02]>>
  %y = llm.linear %x, %w : tensor<4x2x!wide>
  %z = llm.add %y, %x : tensor<4x2x!wide>
  %out = qdq.convert %z : tensor<4x2x!narrow>
  func.return %out : tensor<4x2x!narrow>
}

// CHECK:      @on_the_npu
// CHECK-NEXT: llm.neg %x : tensor<4x!qdq.q<u16
func.func @on_the_npu(%x: tensor<4x!wide>) -> tensor<4x!wide> {
  %y = llm.neg %x : tensor<4x!wide>
  func.return %y : tensor<4x!wide>
}
