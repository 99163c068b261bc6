// RUN: npuc-opt %s --pipeline='set-target{soc=8gen3},set-lookahead{window=4}' | filecheck %s
// RUN: npuc-opt %s --pipeline='set-target{soc=8gen3 share-weights=false}' | filecheck %s --check-prefix=ASKED

// CHECK:      htp.target = {soc = "SM8650", share_weights = true
// CHECK-SAME: step.lookahead = {ngram = 3{{.*}}, window = 4
// ASKED:      share_weights = false
func.func @large(%x: tensor<1x4096xf32>) -> tensor<1x4096xf32> {
  %w = llm.weight 0.0 : tensor<4096x4096xf32>
  %y = llm.linear %x, %w : tensor<1x4096xf32>
  func.return %y : tensor<1x4096xf32>
}
