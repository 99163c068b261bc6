// RUN: npuc-opt %s --check-results --verify-diagnostics --pipeline='fuse-add-rmsnorm' | filecheck %s

// The sum is read before the norm's weight is defined, so the fused op gets a copy of it.
// CHECK:      %w = llm.weight
// CHECK-NEXT: %sum, %normal = cpu.add_rms_norm %x, %y, %w {epsilon = 1.0e-05}
// CHECK-NEXT: %early = llm.neg %sum
// CHECK:      %shifted = llm.add %early
// CHECK-NEXT: llm.rms_norm %shifted
func.func @residual(%x: tensor<4x8xf32>, %y: tensor<4x8xf32>) -> (tensor<4x8xf32>, tensor<4x8xf32>) attributes {target = "cpu"} {
  %sum = llm.add %x, %y : tensor<4x8xf32>
  %early = llm.neg %sum : tensor<4x8xf32>
  %w = llm.weight random(1, [8]) : tensor<8xf32>
  %normal = llm.rms_norm %sum, %w {epsilon = 1.0e-05} : tensor<4x8xf32>
  %shifted = llm.add %early, %w : tensor<4x8xf32>
  // expected-remark@+1 {{not fused: the sum is not of two matrices of one shape}}
  %other = llm.rms_norm %shifted {epsilon = 1.0e-05} : tensor<4x8xf32>
  func.return %normal, %other : tensor<4x8xf32>, tensor<4x8xf32>
}
