// RUN: npuc-opt %s --split-input-file --verify-diagnostics --pipeline='lower-to-cpu' | filecheck %s

// A slice of rows is a view, and is copied only for a kernel that needs adjacent rows.
// CHECK-LABEL: @views
// CHECK:      %x.blocks = cpu.quantize_rows %x : tensor<4x8x!cpu.blocks>
// CHECK-NEXT: %y = cpu.matmul %x.blocks, %w : tensor<4x16xf32>
// CHECK-NEXT: %half = cpu.view %y {start = 8} : tensor<4x8xf32>
// CHECK-NEXT: %heads = cpu.view %half {start = 0} : tensor<4x2x4xf32>
// CHECK-NEXT: %normal = cpu.rms_norm %heads
// CHECK-NEXT: %[[COPY:.*]] = cpu.quantize %half : tensor<4x8xf32>
// CHECK-NEXT: %turned = cpu.strided %[[COPY]] {function = "copy", strides = {{..}}1, 8, 0]]} : tensor<8x4xf32>
func.func @views(%x: tensor<4x8xf32>) -> (tensor<4x2x4xf32>, tensor<8x4xf32>) attributes {target = "cpu"} {
  %w = llm.weight from_blocks(to_blocks(random(1, [16, 8]), "q8_0"), "q8_0", 8) : tensor<16x8xf32>
  %y = llm.linear %x, %w : tensor<4x16xf32>
  %half = llm.slice %y {axis = 1, start = 8, stop = 16} : tensor<4x8xf32>
  %heads = llm.reshape %half : tensor<4x2x4xf32>
  %normal = llm.rms_norm %heads {epsilon = 1.0e-05} : tensor<4x2x4xf32>
  %turned = llm.transpose %half {order = [1, 0]} : tensor<8x4xf32>
  func.return %normal, %turned : tensor<4x2x4xf32>, tensor<8x4xf32>
}

// -----

func.func @refused(%n: tensor<4xi32>, %open: tensor<?xf32>, %half: tensor<4xf16>) attributes {target = "cpu"} {
  // expected-error@+1 {{the CPU has no kernels for integers}}
  %a = llm.add %n, %n : tensor<4xi32>
  // expected-error@+1 {{its sizes are open}}
  %b = llm.neg %open : tensor<?xf32>
  // expected-error@+1 {{run dequantize-cpu first}}
  %c = llm.neg %half : tensor<4xf16>
  func.return
}
