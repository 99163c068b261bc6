// RUN: npuc-opt %s --split-input-file --verify-diagnostics

func.func @undefined(%query: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error@+2 {{%querry is not defined before this use}}
  // expected-note@below {{did you mean %query?}}
  %y = llm.neg %querry : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @used_early(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error@+1 {{%z is not defined before this use}}
  %y = "llm.neg"(%z) : (tensor<8xf32>) -> tensor<8xf32>
  %z = llm.neg %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

%outside = llm.weight 1.0 : tensor<8xf32>
func.func @captures() -> tensor<8xf32> {
  // expected-error@+1 {{operand 0 (%outside) is not defined earlier in this function}}
  return %outside : tensor<8xf32>
}

// -----

// expected-error@+1 {{a function must end with func.return}}
func.func @no_return(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = llm.neg %x : tensor<8xf32>
}

// -----

func.func @early_return(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32> // expected-error {{it must be the last op of a function}}
  return %x : tensor<8xf32>
}

// -----

// expected-error@+1 {{a function must be a single block}}
func.func @two_blocks(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
^second:
  return %x : tensor<8xf32>
}

// -----

func.func @wrong_result(%x: tensor<8xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{it returns tensor<8xf32>, but the function declares tensor<4xf32>}}
  return %x : tensor<8xf32>
}

// -----

func.func @twice() {
  return
}
// expected-error@+1 {{@twice is already defined}}
func.func @twice() {
  return
}

// -----

func.func @misspelled_option(%x: tensor<4x2x8xf32>) -> tensor<4x2x8xf32> {
  // expected-error@+1 {{it has no attribute `scael`: did you mean `scale`?}}
  %y = llm.attention %x, %x, %x {scael = 0.5} : tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

// -----

func.func @unknown_dialect(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error@+2 {{unknown op 'acme.frobnicate'}}
  // expected-note@+1 {{--load}}
  %y = acme.frobnicate %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @every_fault_at_once(%x: tensor<8xf32>) {
  // expected-error-re@+1 {{llm.neg: the result must have shape {{.*}}, not [4]}}
  %y = llm.neg %x : tensor<4xf32>
  // expected-error@+1 {{epsilon}}
  %z = llm.rms_norm %x : tensor<8xf32>
  return
}
