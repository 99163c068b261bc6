// RUN: npuc-opt %s --pipeline='leave-room{rank=4 modules=up_proj}' | filecheck %s
// RUN: npuc-opt %s --pipeline='leave-room{rank=4 modules=up_proj},calibrate,widen-for-adapters,quantize' | filecheck %s --check-prefix=CODES

// CHECK: report.adapter_rank = 4
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x96xf32> {
  %table = llm.weight random(0, [96, 16]) : tensor<96x16xf32>
  %x = llm.embedding %table, %tokens : tensor<?x16xf32>
  %w = llm.weight random(1, [8, 16]) : tensor<8x16xf32>
  // CHECK: %y.down = step.held {tensor = "npu.y.down"} : tensor<16x4x!qdq.q<u8, {{.*}}offset -128>>
  // CHECK: %y.up = step.held {tensor = "npu.y.up"} : tensor<4x8x!qdq.q<u8, {{.*}}offset -128>>
  // CHECK: %y.adapted = llm.low_rank %y, %x, %y.down, %y.up : tensor<?x8xf32>
  // CODES: llm.low_rank %y, %x, %y.down, %y.up {middle = !qdq.q<u16
  %y = llm.linear %x, %w : tensor<?x8xf32> loc("mlp.up_proj")
  %head = llm.weight random(2, [96, 8]) : tensor<96x8xf32>
  // CHECK: %logits = llm.linear %y.adapted, %head
  // CHECK-NOT: llm.low_rank
  %logits = llm.linear %y, %head : tensor<?x96xf32> loc("lm_head")
  func.return %logits : tensor<?x96xf32>
}
