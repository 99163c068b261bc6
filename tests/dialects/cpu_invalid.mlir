// RUN: npuc-opt %s --split-input-file --verify-diagnostics

func.func @view(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{[4, 4] is not a view of [4, 8]}}
  %y = cpu.view %x {start = 5} : tensor<4x4xf32>
  func.return
}

// -----

func.func @unrounded(%x: tensor<4x8xf32>) {
  %w = llm.weight from_blocks(to_blocks(random(1, [16, 8]), "q8_0"), "q8_0", 8) : tensor<16x8xf32>
  // expected-error@+1 {{a q8_0 matrix takes rows of !cpu.blocks}}
  %y = cpu.matmul %x, %w : tensor<4x16xf32>
  func.return
}

// -----

func.func @variable_matrix(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{the matrix must be an llm.weight}}
  %y = cpu.matmul %x, %x : tensor<4x4xf32>
  func.return
}

// -----

func.func @strides(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{the strides lead outside an operand}}
  %y = cpu.strided %x {function = "copy", strides = [[1, 9, 0]]} : tensor<8x4xf32>
  func.return
}

// -----

func.func @wide_codes(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{8 or 16 bits with one scale}}
  %y = cpu.quantize %x : tensor<4x8x!qdq.q<s32, scale 0.5, offset 0>>
  func.return
}

// -----

func.func @cache_type(%q: tensor<1x2x4xf32>, %k: tensor<1x4x1xf16>, %v: tensor<1x1x4xf16>, %parents: tensor<1xi32>, %extent: tensor<3xi32>, %keys: tensor<1x4x8xf32>, %values: tensor<1x8x4xf32>) {
  // expected-error@+1 {{the new entries must have the cache's element types}}
  %y = cpu.attention %q, %k, %v, %parents, %extent, %keys, %values {scale = 0.5} : tensor<1x2x4xf32>
  func.return
}
