// RUN: npuc-opt %s --pipeline='legalize{soc=SM8450}' | filecheck %s
// RUN: npuc-opt %s --pipeline='legalize{soc=SM8450}' 2>&1 | filecheck %s --check-prefix=SAID
// RUN: npuc-opt %s --pipeline='legalize{soc=SM8650}' | filecheck %s --check-prefix=LATER

// CHECK:      %[[NARROW:.*]] = qnn.convert %k : tensor<8x8x!qdq.q<u8
// CHECK-NEXT: %y = qnn.matmul %q, %[[NARROW]]
// SAID:       warning[H012]: repaired: SM8450 (HTP v69) cannot multiply two 16-bit tensors
// SAID:       keeps 8 of its 16 bits
// LATER-NOT:  qnn.convert
// LATER:      %y = qnn.matmul %q, %k
!u16 = !qdq.q<u16, scale 0.001, offset -32768>
func.func @scores(%q: tensor<8x8x!u16>, %k: tensor<8x8x!u16>) -> tensor<8x8x!u16> {
  %y = qnn.matmul %q, %k : tensor<8x8x!u16>
  func.return %y : tensor<8x8x!u16>
}
