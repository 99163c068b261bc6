// RUN: npuc-opt %s --pipeline='rotate-residual{seed=3}' --check-results --remarks 2>&1 | filecheck %s

// CHECK: the residual stream is not rotated: llm.sigmoid reads it

// CHECK-LABEL: @stream
func.func @stream(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // CHECK-NEXT: rotate(random(0, [12, 4]), 0, 12, 3)
  %in = llm.weight random(0, [12, 4]) : tensor<12x4xf32>
  // CHECK-NEXT: rotate(random(1, [12]), 0, 12, 3)
  %bias = llm.weight random(1, [12]) : tensor<12xf32>
  %h = llm.linear %x, %in, %bias : tensor<?x12xf32>
  %n = llm.rms_norm %h {epsilon = 1.0e-05} : tensor<?x12xf32>
  // CHECK: rotate(rotate(random(2, [12, 12]), {{[01]}}, 12, 3), {{[01]}}, 12, 3)
  %mix = llm.weight random(2, [12, 12]) : tensor<12x12xf32>
  %d = llm.linear %n, %mix : tensor<?x12xf32>
  %sum = llm.add %h, %d : tensor<?x12xf32>
  // CHECK: rotate(random(3, [4, 12]), 1, 12, 3)
  %out = llm.weight random(3, [4, 12]) : tensor<4x12xf32>
  %y = llm.linear %sum, %out : tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @read_by_channel
// CHECK-NOT: rotate
func.func @read_by_channel(%x: tensor<?x4xf32>) -> tensor<?x12xf32> {
  %in = llm.weight random(0, [12, 4]) : tensor<12x4xf32>
  %h = llm.linear %x, %in : tensor<?x12xf32>
  %n = llm.rms_norm %h {epsilon = 1.0e-05} : tensor<?x12xf32>
  %y = llm.sigmoid %n : tensor<?x12xf32>
  func.return %y : tensor<?x12xf32>
}

// A norm after a block has no weight that could take the rotation, so a product follows it.
// CHECK-LABEL: @norm_after_a_block
func.func @norm_after_a_block(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // CHECK: rotate(random(0, [256, 4]), 0, 128, 3)
  %in = llm.weight random(0, [256, 4]) : tensor<256x4xf32>
  %h = llm.linear %x, %in : tensor<?x256xf32>
  %n = llm.rms_norm %h {epsilon = 1.0e-05} : tensor<?x256xf32>
  %mix = llm.weight random(2, [256, 256]) : tensor<256x256xf32>
  %d = llm.linear %n, %mix : tensor<?x256xf32>
  %gamma = llm.weight random(4, [256]) : tensor<256xf32>
  // CHECK: %post.rotated = llm.linear {{.*}} : tensor<?x2x128xf32>
  %post = llm.rms_norm %d, %gamma {epsilon = 1.0e-05} : tensor<?x256xf32>
  %sum = llm.add %h, %post : tensor<?x256xf32>
  %out = llm.weight random(3, [4, 256]) : tensor<4x256xf32>
  %y = llm.linear %sum, %out : tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}
