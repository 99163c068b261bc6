// RUN: npuc-opt %s --verify-diagnostics --pipeline='skip-spare-rows' | filecheck %s

// CHECK-LABEL: @marked
// CHECK: %before = cpu.add %x, %x {live = "rows"}
// CHECK: %after = cpu.add %chosen, %chosen {live = "wanted"}
// CHECK: %unrelated = cpu.add %other, %other :
func.func @marked(%x: tensor<4x8xf32>, %other: tensor<4x8xf32>, %wanted: tensor<4xi32>, %extent: tensor<3xi32>) attributes {target = "cpu"} {
  %before = cpu.add %x, %x : tensor<4x8xf32>
  %chosen = cpu.wanted_rows %before, %wanted, %extent : tensor<4x8xf32>
  %after = cpu.add %chosen, %chosen : tensor<4x8xf32>
  %unrelated = cpu.add %other, %other : tensor<4x8xf32>
  func.return
}

// CHECK-LABEL: @mixed
// CHECK-NOT:   live
func.func @mixed(%x: tensor<4x8xf32>, %wanted: tensor<4xi32>, %extent: tensor<3xi32>) attributes {target = "cpu"} {
  %before = cpu.add %x, %x : tensor<4x8xf32>
  // expected-remark@+1 {{every row is computed, because this op may mix them}}
  %refolded = cpu.view %before : tensor<8x4xf32>
  %chosen = cpu.wanted_rows %before, %wanted, %extent : tensor<4x8xf32>
  func.return
}
