// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32},specialize{prefill=8},outline,assign-io,clean-up' | filecheck %s
// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=32},specialize{prefill=8},outline,assign-io{convention=plain}' | filecheck %s --check-prefix=PLAIN
// RUN: npuc-opt %s --pipeline=assign-io,clean-up | filecheck %s --check-prefix=ALONE

// CHECK-LABEL: func.func @prompt_ar8_cl32_1_of_1(
// CHECK-SAME:  tensor<1x8xi32> {io.name = "input_ids"}
// CHECK-SAME:  tensor<1x1x8x32xf32> {io.name = "attention_mask"}
// CHECK-SAME:  tensor<1x1x8x2xf32> {io.name = "position_ids_cos"}
// CHECK-SAME:  tensor<1x1x8x2xf32> {io.name = "position_ids_sin"}
// CHECK-SAME:  tensor<2x1x4x24xf32> {io.name = "past_key_0_in"}
// CHECK-SAME:  tensor<2x1x24x4xf32> {io.name = "past_value_0_in"}
// CHECK-SAME:  -> (tensor<2x1x4x8xf32> {io.name = "past_key_0_out"}
// CHECK-SAME:  tensor<2x1x8x4xf32> {io.name = "past_value_0_out"}
// CHECK-SAME:  tensor<1x8x16xf32> {io.name = "logits"})
// CHECK:       step.call @prompt_ar8_cl32_1_of_1(%tokens, %mask, %cos, %sin, %past_key.0, %past_value.0)

// PLAIN:       func.func @prefill_8x32_0(%tokens: tensor<8xi32> {io.name = "tokens"}
// PLAIN-SAME:  tensor<2x4x8xf32> {io.name = "new_key_0"}

// With no caller in the module, the shapes and the order stay.
// ALONE:       @forward(%input_ids: tensor<?xi32> {io.name = "input_ids"}, %position_ids: tensor<?xi32> {io.name = "position_ids"}) -> (tensor<?x16xf32> {io.name = "logits"})
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x16xf32> {
  %cos, %sin = step.rope_table %positions {frequencies = [1.0, 0.1]} : tensor<?x2xf32>, tensor<?x2xf32>
  %table = llm.weight random(0, [16, 8]) : tensor<16x8xf32>
  %x = llm.embedding %table, %tokens : tensor<?x8xf32>
  %heads = llm.reshape %x : tensor<?x2x4xf32>
  %q = llm.rope %heads, %cos, %sin : tensor<?x2x4xf32>
  %mixed = llm.attention %q, %q, %heads : tensor<?x2x4xf32>
  %hidden = llm.reshape %mixed : tensor<?x8xf32>
  %normal = llm.rms_norm %hidden {epsilon = 1.0e-05} : tensor<?x8xf32>
  %logits = llm.linear %normal, %table : tensor<?x16xf32>
  func.return %logits : tensor<?x16xf32>
}

// An input, a constant and an output are each copied before they are output (again).
// ALONE-LABEL: @roles
// ALONE-SAME:  {io.name = "x.1"}, {{.*}} {io.name = "c"}, {{.*}} {io.name = "y"}, {{.*}} {io.name = "y.1"}
// ALONE-DAG:   %[[X:.*]] = llm.reshape %x
// ALONE-DAG:   %[[C:.*]] = llm.reshape %c
// ALONE-DAG:   %[[Y:.*]] = llm.reshape %y
// ALONE:       func.return %[[X]], %[[C]], %y, %[[Y]]
func.func @roles(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) {
  %c = llm.weight [1.0, 2.0] : tensor<2xf32>
  %y = llm.add %x, %c : tensor<2xf32>
  func.return %x, %c, %y, %y : tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>
}
