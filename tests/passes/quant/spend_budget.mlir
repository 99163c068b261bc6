// RUN: npuc-opt %s --pipeline='spend-budget{size=3400 precisions=w4a16-pc,w8a16}' | filecheck %s
// RUN: not npuc-opt %s --pipeline='spend-budget{size=1kB}' 2>&1 | filecheck %s --check-prefix=SMALL

// SMALL: the weights do not fit in 1.0 kB: at the fewest bits they take 2.3 kB
// There is room for one of the two at 8 bits, and one of them hardly reaches the logits.
func.func @f(%x: tensor<?x64xf32>) -> tensor<?x32xf32> {
  %faint = llm.weight random(0, [32, 64], 0.001) : tensor<32x64xf32>
  // CHECK: %a = llm.linear %x, %faint {precision = "w4a16-pc"}
  %a = llm.linear %x, %faint : tensor<?x32xf32>
  %loud = llm.weight random(1, [32, 64], 0.2) : tensor<32x64xf32>
  // CHECK: %b = llm.linear %x, %loud {precision = "w8a16"}
  %b = llm.linear %x, %loud : tensor<?x32xf32>
  %y = llm.add %a, %b : tensor<?x32xf32>
  func.return %y : tensor<?x32xf32>
}
