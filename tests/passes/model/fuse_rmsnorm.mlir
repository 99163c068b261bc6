// RUN: npuc-opt %s --pipeline=fuse-rmsnorm --verify-diagnostics --check-results | filecheck %s

!rows = tensor<4x8xf32>
!half = tensor<4x8xf16>
!column = tensor<4x1xf32>

// CHECK-LABEL: @as_transformers_writes_it
// CHECK-NEXT: %y = llm.rms_norm %x, %w {epsilon = 1.0e-06} : tensor<4x8xf16> loc("model.norm")
// CHECK-NEXT: return %y
func.func @as_transformers_writes_it(%x: !half, %w: tensor<8xf16>) -> !half {
  %wide = llm.cast %x : !rows
  %two = llm.weight 2.0 : tensor<f32>
  %square = llm.pow %wide, %two : !rows
  %mean = llm.mean %square {axis = -1} : !column
  %epsilon = llm.weight 1e-6 : tensor<f32>
  %sum = llm.add %mean, %epsilon : !column
  %scale = llm.rsqrt %sum : !column
  %normal = llm.mul %wide, %scale : !rows
  %narrow = llm.cast %normal : !half
  %y = llm.mul %w, %narrow : !half loc("model.norm")
  return %y : !half
}

// CHECK-LABEL: @division_with_no_weight_or_epsilon
// CHECK-NEXT: %y = llm.rms_norm %x {epsilon = 0.0}
// CHECK-NEXT: return %y
func.func @division_with_no_weight_or_epsilon(%x: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %root = llm.sqrt %mean : !column
  %y = llm.div %x, %root : !rows
  return %y : !rows
}

// CHECK-LABEL: @unit_length_times_root_width
// CHECK-NEXT: %y = llm.rms_norm %x {epsilon = 0.125}
func.func @unit_length_times_root_width(%x: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %total = llm.sum %square {axis = 1} : !column
  %one = llm.weight 1.0 : tensor<f32>
  %sum = llm.add %one, %total : !column
  %length = llm.sqrt %sum : !column
  %unit = llm.div %x, %length : !rows
  %root_width = llm.weight 2.8284271 : tensor<f32>
  %y = llm.mul %unit, %root_width : !rows
  return %y : !rows
}

// The weight stays outside when the unweighted norm is needed too, or when it differs by row.
// CHECK-LABEL: @weight_left_outside
// CHECK-NEXT: %normal = llm.rms_norm %x {
// CHECK-NEXT: llm.mul %normal, %w
// CHECK-NEXT: %again = llm.rms_norm %y {
// CHECK-NEXT: llm.mul %again, %by_row
func.func @weight_left_outside(%x: !rows, %w: tensor<8xf32>, %by_row: !column) -> (!rows, !rows) {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  %normal = llm.mul %scale, %x : !rows
  %y = llm.mul %normal, %w : !rows
  %square.2 = llm.mul %y, %y : !rows
  %mean.2 = llm.mean %square.2 {axis = 1} : !column
  %scale.2 = llm.rsqrt %mean.2 : !column
  %again = llm.mul %scale.2, %y : !rows
  %z = llm.mul %again, %by_row : !rows
  return %z, %normal : !rows, !rows
}

// Nothing from here on is fused.
// CHECK-LABEL: @wrong_axis
// CHECK-NOT: llm.rms_norm
func.func @wrong_axis(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %square = llm.mul %x, %x : tensor<8x8xf32>
  %mean = llm.mean %square {axis = 0} : tensor<1x8xf32>
  %scale = llm.rsqrt %mean : tensor<1x8xf32>
  // expected-remark@+1 {{not fused: the mean is along axis 0, not the last axis}}
  %y = llm.mul %x, %scale : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

func.func @turned_sideways(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %square = llm.mul %x, %x : tensor<8x8xf32>
  %mean = llm.mean %square {axis = 1} : tensor<8x1xf32>
  %row = llm.reshape %mean : tensor<1x8xf32>
  %scale = llm.rsqrt %row : tensor<1x8xf32>
  // expected-remark@+1 {{not fused: the mean does not line up with its own row}}
  %y = llm.mul %x, %scale : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

func.func @shared_mean(%x: !rows) -> (!rows, !column) {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  // expected-remark@+1 {{not fused: %mean has another user}}
  %y = llm.mul %x, %scale : !rows
  return %y, %mean : !rows, !column
}

func.func @shared_square(%x: !rows) -> (!rows, !rows) {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  // expected-remark@+1 {{not fused: %square has another user}}
  %y = llm.mul %x, %scale : !rows
  return %y, %square : !rows, !rows
}

func.func @shared_scale(%x: !rows) -> (!rows, !column) {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  // expected-remark@+1 {{not fused: %scale has another user}}
  %y = llm.mul %x, %scale : !rows
  return %y, %scale : !rows, !column
}

func.func @another_tensor(%x: !rows, %other: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  // expected-remark@+1 {{not fused: x is %other in one place, and %x in another}}
  %y = llm.mul %other, %scale : !rows
  return %y : !rows
}

func.func @epsilon_outside_the_root(%x: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %root = llm.sqrt %mean : !column
  %epsilon = llm.weight 0.5 : tensor<f32>
  %sum = llm.add %root, %epsilon : !column
  // expected-remark@+1 {{not fused: epsilon is added after the root}}
  %y = llm.div %x, %sum : !rows
  return %y : !rows
}

func.func @sum_for_mean(%x: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %total = llm.sum %square {axis = 1} : !column
  %scale = llm.rsqrt %total : !column
  // expected-remark@+1 {{not fused: the result is 0.3536 times what it should be}}
  %y = llm.mul %x, %scale : !rows
  return %y : !rows
}

func.func @times_the_root(%x: !rows) -> !rows {
  %square = llm.mul %x, %x : !rows
  %mean = llm.mean %square {axis = 1} : !column
  %root = llm.sqrt %mean : !column
  // expected-remark@+1 {{not fused: %mean has the power 0.5, not -0.5}}
  %y = llm.mul %x, %root : !rows
  return %y : !rows
}

func.func @fourth_power(%x: !rows) -> !rows {
  %four = llm.weight 4.0 : tensor<f32>
  %power = llm.pow %x, %four : !rows
  %mean = llm.mean %power {axis = 1} : !column
  %scale = llm.rsqrt %mean : !column
  // expected-remark@+1 {{not fused: %x has the power 4, not 2}}
  %y = llm.mul %x, %scale : !rows
  return %y : !rows
}
