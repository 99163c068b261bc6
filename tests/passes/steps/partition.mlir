// RUN: npuc-opt %s --pipeline='partition{soc=SM8650}' | filecheck %s --check-prefix=PLAIN
// RUN: npuc-opt %s --pipeline='partition{soc=SM8650 pin="sigmoid=cpu"}' | filecheck %s
// RUN: npuc-opt %s --pipeline='partition{pin="block.*=cpu","down=npu"}' | filecheck %s --check-prefix=MODULE
// RUN: npuc-opt %s --pipeline='partition{pin="sigmoid=cpu"},outline,assign-io' | filecheck %s --check-prefix=REGIONS
// RUN: not npuc-opt %s --pipeline='partition{pin="sigmod=cpu"}' 2>&1 | filecheck %s --check-prefix=TYPO

// PLAIN:     attributes {why = "the NPU can run every op, so nothing crosses"}
// PLAIN-NOT: target

// The product of the two sigmoids follows them, so that one tensor crosses back instead of two.
// CHECK: %up = llm.linear %x, %w {target = "npu", why = "the mode keeps products on the NPU"}
// CHECK: %a = llm.sigmoid %up {target = "cpu", why = "pinned by sigmoid=cpu"}
// CHECK: %minus = llm.neg %up {target = "cpu", why = "beside its neighbours on the CPU, less has to cross"}
// CHECK: %both = llm.mul %a, %b {target = "cpu", why = "beside its neighbours on the CPU, less has to cross"}
// CHECK: %y = llm.neg %down {target = "npu", why = "it is faster on the NPU, crossings counted"}

// MODULE: %up = llm.linear %x, %w {target = "cpu", why = "pinned by block.*=cpu"}
// MODULE: %down = llm.linear %both, %w {target = "npu", why = "pinned by down=npu"}

// REGIONS: func.func @mlp_1(%up: tensor<4x8xf32> {io.name = "up"}) -> (tensor<4x8xf32> {io.name = "both"}) attributes {target = "cpu"}
// REGIONS: step.call @mlp_0
// REGIONS: step.call @mlp_1
// REGIONS: step.call @mlp_2

// TYPO: the pin 'sigmod=cpu' matches no kind of op and no module
// TYPO: did you mean 'sigmoid'?
func.func @mlp(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = llm.weight random(1, [8, 8]) : tensor<8x8xf32>
  %up = llm.linear %x, %w : tensor<4x8xf32> loc("block.up")
  %a = llm.sigmoid %up : tensor<4x8xf32>
  %minus = llm.neg %up : tensor<4x8xf32>
  %b = llm.sigmoid %minus : tensor<4x8xf32>
  %both = llm.mul %a, %b : tensor<4x8xf32>
  %down = llm.linear %both, %w : tensor<4x8xf32> loc("block.down")
  %y = llm.neg %down : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
