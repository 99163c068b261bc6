// RUN: npuc-opt %s --pipeline=fuse-rmsnorm --verify-diagnostics --check-results | filecheck %s

!rows = tensor<1x4x8xf32>
!column = tensor<1x4x1xf32>

// CHECK-LABEL: @float
// CHECK-NEXT: %w = qnn.constant reshape(random(1, [1, 1, 8]), [8]) : tensor<8xf32>
// CHECK-NEXT: %y = qnn.rms_norm %x, %w {axes = [2], epsilon = 1.0e-05}
// CHECK-NEXT: return
func.func @float(%x: !rows) -> !rows {
  %two = qnn.constant [2.0] : tensor<1xf32>
  %square = qnn.binary %x, %two {operation = 16} : !rows
  %flat = qnn.reduce_mean %square {axes = [2], keep_dims = false} : tensor<1x4xf32>
  %mean = qnn.reshape %flat : !column
  %epsilon = qnn.constant [1e-5] : tensor<1xf32>
  %sum = qnn.add %mean, %epsilon : !column
  %root = qnn.unary %sum {operation = 15} : !column
  %normal = qnn.div %x, %root : !rows
  %w = qnn.constant random(1, [1, 1, 8]) : tensor<1x1x8xf32>
  %y = qnn.mul %w, %normal : !rows
  return %y : !rows
}

!signed = tensor<4x8x!qdq.q<u16, scale 0.0002, offset -32768>>
!squares = tensor<4x8x!qdq.q<u16, scale 0.0002, offset 0>>
!means = tensor<4x1x!qdq.q<u16, scale 0.0001, offset 0>>

// CHECK-LABEL: @quantized
// CHECK-NEXT: %y.gamma = qnn.constant {{.*}} : tensor<8x!qdq.q<u8,
// CHECK-NEXT: %y = qnn.rms_norm %x, %y.gamma {axes = [1], epsilon = 0.0}
// CHECK-NEXT: return
func.func @quantized(%x: !signed) -> !signed {
  %square = qnn.mul %x, %x : !squares
  %mean = qnn.reduce_mean %square {axes = [1], keep_dims = true} : !means
  %scale = qnn.rsqrt %mean : !means
  %y = qnn.mul %x, %scale : !signed
  return %y : !signed
}

// CHECK-LABEL: @two_axes
// CHECK-NOT: qnn.rms_norm
func.func @two_axes(%x: !rows) -> !rows {
  %square = qnn.mul %x, %x : !rows
  %mean = qnn.reduce_mean %square {axes = [1, 2], keep_dims = true} : tensor<1x1x1xf32>
  %scale = qnn.rsqrt %mean : tensor<1x1x1xf32>
  // expected-remark@+1 {{not fused: the mean is along axis 1, 2, not the last axis}}
  %y = qnn.mul %x, %scale : !rows
  return %y : !rows
}
