// RUN: npuc-opt %s --split-input-file --check-results --pipeline='split-heads,split-heads' | filecheck %s
// RUN: npuc-opt %s --split-input-file --check-results --pipeline='split-heads,lower-to-qnn' | filecheck %s --check-prefix=QNN

// The walk goes back through any op that works by head, to a projection or else to a split.
// CHECK-LABEL: func.func @attend
// CHECK:       %q = llm.linear %x, %w : tensor<4x8xf32, #llm.by_head>
// CHECK:       %heads = llm.reshape %q : tensor<4x2x4xf32, #llm.by_head>
// CHECK:       %capped = llm.tanh %heads : tensor<4x2x4xf32, #llm.by_head>
// CHECK:       %[[K:.*]] = llm.split_heads %k : tensor<4x1x4xf32, #llm.by_head>
// CHECK:       %normal = llm.layer_norm %[[K]] {{.*}} : tensor<4x1x4xf32, #llm.by_head>
// CHECK:       llm.attention %capped, %normal,
// CHECK:       %[[WHOLE:.*]] = llm.join_heads %capped : tensor<4x2x4xf32>
// CHECK-NEXT:  llm.add %y, %[[WHOLE]]
// QNN:         %capped.h0 = qnn.tanh
// QNN:         %capped.h1 = qnn.tanh
// QNN:         %capped = qnn.concat %capped.h0, %capped.h1
func.func @attend(%x: tensor<4x8xf32>, %k: tensor<4x1x4xf32>, %v: tensor<4x1x4xf32>) -> tensor<4x2x4xf32> {
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %q = llm.linear %x, %w : tensor<4x8xf32>
  %heads = llm.reshape %q : tensor<4x2x4xf32>
  %capped = llm.tanh %heads : tensor<4x2x4xf32>
  %normal = llm.layer_norm %k {epsilon = 1.0e-05} : tensor<4x1x4xf32>
  %y = llm.attention %capped, %normal, %v : tensor<4x2x4xf32>
  %sum = llm.add %y, %capped : tensor<4x2x4xf32>
  func.return %sum : tensor<4x2x4xf32>
}

// -----

// A projection that something else reads stays whole.
// CHECK-LABEL: func.func @shared
// CHECK:       %q = llm.linear %x, %w : tensor<4x8xf32>
// CHECK:       llm.split_heads %heads
func.func @shared(%x: tensor<4x8xf32>, %k: tensor<4x1x4xf32>) -> (tensor<4x2x4xf32>, tensor<4x8xf32>) {
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %q = llm.linear %x, %w : tensor<4x8xf32>
  %heads = llm.reshape %q : tensor<4x2x4xf32>
  %y = llm.attention %heads, %k, %k : tensor<4x2x4xf32>
  func.return %y, %q : tensor<4x2x4xf32>, tensor<4x8xf32>
}
