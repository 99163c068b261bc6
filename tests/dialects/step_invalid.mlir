// RUN: npuc-opt %s --split-input-file --verify-diagnostics

step.cache @key.0 {layer = 0, holds = "key", token_axis = 2} : tensor<1x4x32xf32>
func.func @f() {
  // expected-error@+1 {{did you mean @key.0?}}
  %k = step.cache_read @keys.0 : tensor<1x4x8xf32>
  func.return
}

// -----

step.cache @key.0 {layer = 0, holds = "key", token_axis = 2} : tensor<1x4x32xf32>
func.func @f() {
  // expected-error@+1 {{@key.0 holds 32 tokens, not 33}}
  %k = step.cache_read @key.0 : tensor<1x4x33xf32>
  func.return
}

// -----

step.cache @key.0 {layer = 0, holds = "key", token_axis = 2} : tensor<1x4x32xf32>
func.func @f(%k: tensor<1x4x2xf16>) {
  // expected-error@+1 {{entries of @key.0 must be tensor<1x4x2xf32>}}
  step.cache_write @key.0(%k)
  func.return
}

// -----

func.func @f() {
  // expected-error@+1 {{a mask has a column for each of its rows}}
  %m = step.mask : tensor<4x2xf32>
  func.return
}

// -----

func.func @f(%p: tensor<4xi32>) {
  // expected-error@+1 {{the cosines must have shape [4, 1]}}
  %c, %s = step.rope_table %p {frequencies = [1.0]} : tensor<4x2xf32>, tensor<4x2xf32>
  func.return
}

// -----

func.func @g(%x: tensor<8xf32>) -> tensor<8xf32> {
  func.return %x : tensor<8xf32>
}
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error@+1 {{shape [2, 3] does not fill [8]}}
  %y = step.call @g(%x) : tensor<8xf32>
  func.return
}

// -----

func.func @f() {
  // expected-error@+1 {{@f is not a graph}}
  step.call @f : tensor<8xf32>
  func.return
}
