// RUN: npuc-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4x8xf32>, %w: tensor<16x6xf32>) {
  // expected-error@+1 {{the weight takes 6 inputs, but the operand has shape [4, 8]}}
  %y = llm.linear %x, %w : tensor<4x16xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %w: tensor<16x8xf32>) {
  // expected-error@+1 {{the result must have shape [4, 16], not [4, 8]}}
  %y = llm.linear %x, %w : tensor<4x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %w: tensor<16x8xf32>, %b: tensor<8xf32>) {
  // expected-error@+1 {{the bias must have shape [16], not [8]}}
  %y = llm.linear %x, %w, %b : tensor<4x16xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %t: tensor<4xf32>) {
  // expected-error@+1 {{the tokens must be integers}}
  %y = llm.embedding %x, %t : tensor<4x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{epsilon cannot be negative}}
  %y = llm.rms_norm %x {epsilon = -1.0} : tensor<4x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x2x3xf32>, %c: tensor<4x1xf32>) {
  // expected-error@+1 {{the head size must be even, not 3}}
  %y = llm.rope %x, %c, %c : tensor<4x2x3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<?x3x4xf32>, %k: tensor<?x2x4xf32>) {
  // expected-error@+1 {{3 query heads do not divide among 2}}
  %y = llm.attention %q, %k, %k : tensor<?x3x4xf32>
  func.return
}

// -----

func.func @f(%q: tensor<2x1x4xf32>, %k: tensor<1x2x4xf32>, %m: tensor<2x3xf32>) {
  // expected-error@+1 {{the mask must have shape [2, 2], not [2, 3]}}
  %y = llm.cached_attention %q, %k, %k, %m {key_axis = 1, value_axis = 1} : tensor<2x1x4xf32>
  func.return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %y: tensor<4x8xf32>) {
  // expected-error@+1 {{shapes [?, 8] and [4, 8] do not broadcast}}
  %z = llm.add %x, %y : tensor<4x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{shape [4, 8] has no axis 2}}
  %y = llm.mean %x {axis = 2} : tensor<4x1xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{cannot reshape [4, 8] to [5, 6]}}
  %y = llm.reshape %x : tensor<5x6xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{must name each of the 2 axes once}}
  %y = llm.transpose %x {order = [0, 0]} : tensor<4x4xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{6 to 9 is not a range within 0 to 8}}
  %y = llm.slice %x {axis = 1, start = 6, stop = 9} : tensor<4x3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %y: tensor<2x8xf32>) {
  // expected-error@+1 {{differ outside axis 1}}
  %z = llm.concat %x, %y {axis = 1} : tensor<4x16xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{cannot multiply shapes [4, 8] and [4, 8]}}
  %z = llm.matmul %x, %x : tensor<4x8xf32>
  func.return
}

// -----

func.func @f() {
  // expected-error@+1 {{a weight's shape cannot have an open size}}
  %w = llm.weight 1.0 : tensor<?x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error@+1 {{the operand must be quantized}}
  %y = qdq.dequantize %x : tensor<4xf32>
  func.return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error@+1 {{quantized types change with qdq.quantize}}
  %y = llm.cast %x : tensor<4x!qdq.q<u8, scale 1.0>>
  func.return
}

// -----

func.func @f(%x: tensor<4x6xf32>) {
  // expected-error@+1 {{6 inputs do not divide into 4 blocks}}
  %y = qdq.quantize %x : tensor<4x6x!qdq.q<s8, axis 0, blocks 4>>
  func.return
}

// -----

func.func @f(%x: tensor<4x2x4xf32>) -> tensor<4x2x4xf32> {
  // expected-error@+1 {{it has no attribute `causal`}}
  %y = llm.attention %x, %x, %x {causal = false} : tensor<4x2x4xf32>
  func.return %y : tensor<4x2x4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{did you mean `approximate`?}}
  %y = llm.gelu %x {aproximate = "tanh", my.note = 1} : tensor<4xf32>
  func.return %y : tensor<4xf32>
}
