// RUN: npuc-opt %s --pipeline='rescore-head' | filecheck %s
// RUN: npuc-opt %s --pipeline='rescore-head,calibrate,quantize' | filecheck %s --check-prefix=CODES

// 64 does not divide the vocabulary, and 48 is the most that does.
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x96xf32> {
  %table = llm.weight random(0, [96, 16]) : tensor<96x16xf32>
  %x = llm.embedding %table, %tokens : tensor<?x16xf32>
  %w = llm.weight random(1, [96, 16]) : tensor<96x16xf32>
  // CHECK: %logits = llm.linear %x, %w {{.*}}rescore.lanes = 48, rescore.weight = #llm.data<random(1, [96, 16])>
  // CODES: %logits.coarse = llm.linear %x, %w :
  // CODES: %logits.errors = llm.weight blob({{.*}}) : tensor<96x16x!qdq.q<u8
  // CODES: %logits = llm.rescore %logits.coarse, %x, %logits.errors {lanes = 48}
  %logits = llm.linear %x, %w {precision = "w4a16-pc"} : tensor<?x96xf32>
  func.return %logits : tensor<?x96xf32>
}
