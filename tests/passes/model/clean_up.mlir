// RUN: npuc-opt %s --pipeline=clean-up | filecheck %s

// CHECK-LABEL: @chains
// CHECK-NEXT:  %b = llm.reshape %x : tensor<24xf32>
// CHECK-NEXT:  %d = llm.transpose %x {order = [2, 0, 1]} : tensor<4x2x3xf32>
// CHECK-NEXT:  func.return %b, %d, %x
func.func @chains(%x: tensor<2x3x4xf32>) -> (tensor<24xf32>, tensor<4x2x3xf32>, tensor<2x3x4xf32>) {
  %a = llm.reshape %x : tensor<6x4xf32>
  %b = llm.reshape %a : tensor<24xf32>
  %c = llm.transpose %x {order = [1, 0, 2]} : tensor<3x2x4xf32>
  %d = llm.transpose %c {order = [2, 1, 0]} : tensor<4x2x3xf32>
  %e = llm.transpose %c {order = [1, 0, 2]} : tensor<2x3x4xf32>
  func.return %b, %d, %e : tensor<24xf32>, tensor<4x2x3xf32>, tensor<2x3x4xf32>
}

// CHECK-LABEL: @repeats
// CHECK-NEXT:  %a = llm.exp %x
// CHECK-NEXT:  %sum = llm.add %a, %a
// CHECK-NEXT:  func.return
func.func @repeats(%x: tensor<2xf32>) -> tensor<2xf32> {
  %unused = llm.neg %x : tensor<2xf32>
  %a = llm.exp %x : tensor<2xf32>
  %b = llm.exp %x : tensor<2xf32>
  %sum = llm.add %a, %b : tensor<2xf32>
  func.return %sum : tensor<2xf32>
}

// The first reshape rounds, and the square transpose moves elements: neither may go.
// CHECK-LABEL: @kept
// CHECK-NEXT:  llm.reshape
// CHECK-NEXT:  llm.reshape
// CHECK-NEXT:  llm.transpose
func.func @kept(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %a = llm.reshape %x : tensor<4xf16>
  %b = llm.reshape %a : tensor<2x2xf32>
  %c = llm.transpose %b {order = [1, 0]} : tensor<2x2xf32>
  func.return %c : tensor<2x2xf32>
}
