// RUN: npuc-opt %s --pipeline='plan-buffers' | filecheck %s

// A view keeps %a alive past %c. Then %d takes its place, and the output takes none.
// CHECK: attributes {target = "cpu", cpu.arena = 384
// CHECK: %a = cpu.add %x, %x {at = [0]}
// CHECK: %b = cpu.add %a, %a {at = [128]}
// CHECK: %c = cpu.add %b, %view {at = [256]}
// CHECK: %d = cpu.add %c, %c {at = [0]}
// CHECK: %e = cpu.add %d, %d {at = [-1]}
func.func @chain(%x: tensor<4x7xf32>) -> tensor<28xf32> attributes {target = "cpu"} {
  %a = cpu.add %x, %x : tensor<4x7xf32>
  %view = cpu.view %a : tensor<4x7xf32>
  %b = cpu.add %a, %a : tensor<4x7xf32>
  %c = cpu.add %b, %view : tensor<4x7xf32>
  %d = cpu.add %c, %c : tensor<4x7xf32>
  %e = cpu.add %d, %d : tensor<4x7xf32>
  %flat = cpu.view %e : tensor<28xf32>
  func.return %flat : tensor<28xf32>
}
