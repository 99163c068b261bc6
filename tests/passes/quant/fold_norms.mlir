// RUN: npuc-opt %s --pipeline=fold-norms --check-results --remarks 2>&1 | filecheck %s

// CHECK: not folded: the norm is read by more than projections

// CHECK-LABEL: @two_readers
func.func @two_readers(%x: tensor<?x8xf32>) -> tensor<?x4xf32> {
  %gamma = llm.weight random(0, [8]) : tensor<8xf32>
  // CHECK-NEXT: %n = llm.rms_norm %x {epsilon
  %n = llm.rms_norm %x, %gamma {epsilon = 1.0e-05} : tensor<?x8xf32>
  // CHECK-NEXT: llm.weight mul(random(1, [4, 8]), random(0, [8]))
  // CHECK-NEXT: llm.weight random(1, [4, 8])
  %w = llm.weight random(1, [4, 8]) : tensor<4x8xf32>
  %a = llm.linear %n, %w : tensor<?x4xf32>
  // A weight that another projection shares stays as it is for that one.
  %b = llm.linear %x, %w : tensor<?x4xf32>
  %y = llm.add %a, %b : tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @also_returned
func.func @also_returned(%x: tensor<?x8xf32>) -> (tensor<?x4xf32>, tensor<?x8xf32>) {
  %gamma = llm.weight 2.0 : tensor<8xf32>
  // CHECK: llm.rms_norm %x, %gamma
  %n = llm.rms_norm %x, %gamma {epsilon = 1.0e-05} : tensor<?x8xf32>
  %w = llm.weight random(1, [4, 8]) : tensor<4x8xf32>
  %y = llm.linear %n, %w : tensor<?x4xf32>
  func.return %y, %n : tensor<?x4xf32>, tensor<?x8xf32>
}
