// RUN: npuc-opt %s --pipeline='bind-kv-cache{context=48},specialize,outline' --check-results | filecheck %s
// RUN: not npuc-opt %s --pipeline=specialize 2>&1 | filecheck %s --check-prefix=UNBOUND

// UNBOUND: run bind-kv-cache before specialize

// CHECK-NOT:   step.cache
// CHECK-LABEL: func.func @encode_32x32(%tokens: tensor<32xi32> {model.port = {kind = "tokens", longest = 48 : i64}})
// CHECK-NEXT:  step.mask {bidirectional = true} : tensor<32x32xf32>
// CHECK-NEXT:  step.call @encode_32x32_0
// CHECK-NEXT:  step.pool %{{.*}} {mode = "mean"} : tensor<?x8xf32>
// CHECK-NEXT:  step.call @encode_32x32_1(%{{.*}}) {batch = 1} : tensor<?x8xf32>
// CHECK-LABEL: func.func @encode_48x48(
// CHECK:       step.call @encode_32x32_1
func.func @embed(%tokens: tensor<?xi32> {model.port = "tokens"})
    -> (tensor<?x8xf32> {model.port = "embedding"}) attributes {model.entry = "embed"} {
  %table = llm.weight random(0, [16, 8]) : tensor<16x8xf32>
  %x = llm.embedding %table, %tokens : tensor<?x8xf32>
  %heads = llm.reshape %x : tensor<?x2x4xf32>
  %mixed = llm.attention %heads, %heads, %heads {bidirectional = true} : tensor<?x2x4xf32>
  %y = llm.reshape %mixed : tensor<?x8xf32>
  %pooled = step.pool %y {mode = "mean"} : tensor<?x8xf32>
  %bent = llm.tanh %pooled : tensor<?x8xf32>
  func.return %bent : tensor<?x8xf32>
}
