// RUN: npuc-opt %s --pipeline=repair-outliers --check-results --remarks 2>&1 | filecheck %s

// CHECK: 1 huge channel split off (12 dB to 40 dB)
// CHECK: keys centred

// CHECK-LABEL: @mlp
func.func @mlp(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %w = llm.weight random(0, [64, 8]) : tensor<64x8xf32>
  %down = llm.weight random(1, [8, 64]) : tensor<8x64xf32>
  %gate = llm.linear %x, %w : tensor<?x64xf32>
  %up = llm.linear %x, %w : tensor<?x64xf32>
  // CHECK: %h.outliers = llm.swiglu %gate.outliers, %up.outliers {{.*}} : tensor<?x32xf32>
  // CHECK-NEXT: %h = llm.swiglu %gate, %up : tensor<?x64xf32>
  %h = llm.swiglu %gate, %up {repair.split_channels = {with = [7], before = 12.0, after = 40.0}} : tensor<?x64xf32>
  // CHECK: %y.sum = llm.add %y, %y.outliers
  %y = llm.linear %h, %down : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}

// CHECK-LABEL: @keys
func.func @keys(%k: tensor<?x1x2xf32>) -> tensor<?x1x2xf32> {
  // CHECK: %k.centred = llm.sub %k, %k.centred.weight
  // CHECK-NEXT: llm.attention %k, %k.centred, %k :
  %y = llm.attention %k, %k, %k {repair.centre_keys = {with = #llm.data<[[3.0, -1.0]]>}} : tensor<?x1x2xf32>
  func.return %y : tensor<?x1x2xf32>
}
