// RUN: npuc-opt %s --pipeline=name-tensors | filecheck %s
// RUN: npuc-opt %s --pipeline=name-tensors,name-tensors | filecheck %s

// CHECK: @forward(%input: tensor<?x4xf32>, %positions: tensor<?xi32>)
func.func @forward(%0: tensor<?x4xf32>, %positions: tensor<?xi32>) -> tensor<?x4xf32> {
  // CHECK-NEXT: %rotary.cos, %rotary.sin = step.rope_table
  %1, %2 = step.rope_table %positions {frequencies = [1.0]} : tensor<?x1xf32>, tensor<?x1xf32> loc("rotary")
  // CHECK-NEXT: %layers.0.up.weight = llm.weight
  %3 = llm.weight random(0, [4, 4]) : tensor<4x4xf32> loc("layers.0.up")
  // CHECK-NEXT: %layers.0.up.bias = llm.weight
  %4 = llm.weight random(1, [4]) : tensor<4xf32> loc("layers.0.up")
  // CHECK-NEXT: %layers.0.up = llm.linear
  %stale = llm.linear %0, %3, %4 : tensor<?x4xf32> loc("layers.0.up")
  // A new op never takes the name that a later one already has.
  // CHECK-NEXT: %layers.0.add.1 = llm.add
  %5 = llm.add %stale, %0 : tensor<?x4xf32> loc("layers.0")
  // CHECK-NEXT: %layers.0.add = llm.add
  %layers.0.add = llm.add %5, %0 : tensor<?x4xf32> loc("layers.0")
  // CHECK-NEXT: %odd_name.7 = llm.rms_norm
  %6 = llm.rms_norm %layers.0.add {epsilon = 1.0e-05} : tensor<?x4xf32> loc("odd/name_7")
  // CHECK-NEXT: %mine = llm.neg
  %mine = llm.neg %6 : tensor<?x4xf32>
  // CHECK-NEXT: %exp = llm.exp
  %7 = llm.exp %mine : tensor<?x4xf32>
  func.return %7 : tensor<?x4xf32>
}
