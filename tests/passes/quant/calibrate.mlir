// RUN: npuc-opt %s --pipeline=calibrate 2>&1 | filecheck %s

// CHECK: calibrate uses seeded random inputs, because @f does not take text
// CHECK: func.func @f({{.*}} attributes {range.0 = [-{{.*}}]}
func.func @f(%x: tensor<?x1x2xf32>) -> tensor<?x1x2xf32> {
  %zero = llm.weight 0.0 : tensor<f32>
  %two = llm.weight [2.0, -1.0] : tensor<2xf32>
  // CHECK: llm.mul %x, %zero {range = [0.0, 0.0]}
  %nothing = llm.mul %x, %zero : tensor<?x1x2xf32>
  // Every row is [2, -1]: 16 bits get room to spare, and 8 bits none.
  // CHECK: llm.add {{.*}} {range = [-2.5, 5.0], range8 = [-1.0, 2.0]}
  %k = llm.add %nothing, %two : tensor<?x1x2xf32>
  // CHECK: llm.attention {{.*}}scores_range = [0.0, 12.5]
  %y = llm.attention %k, %k, %k {scale = 1.0} : tensor<?x1x2xf32>
  func.return %y : tensor<?x1x2xf32>
}

// CHECK-LABEL: @on_cpu
// CHECK-NOT: range
func.func @on_cpu(%x: tensor<?x2xf32>) -> tensor<?x2xf32> attributes {target = "cpu"} {
  %y = llm.neg %x : tensor<?x2xf32>
  func.return %y : tensor<?x2xf32>
}

// A result that is only returned must leave its operand whole for the ops after it.
// CHECK-LABEL: @two_results
// CHECK: llm.add {{.*}} {range =
func.func @two_results(%x: tensor<32x2xf32>) -> (tensor<32x8192xf32>, tensor<32x2xf32>) {
  %w = llm.weight random(0, [8192, 2]) : tensor<8192x2xf32>
  %logits = llm.linear %x, %w : tensor<32x8192xf32>
  %y = llm.add %x, %x : tensor<32x2xf32>
  func.return %logits, %y : tensor<32x8192xf32>, tensor<32x2xf32>
}
