// RUN: npuc-opt %s | npuc-opt | filecheck %s
// RUN: npuc-opt %s --print-op-generic | npuc-opt | filecheck %s

// CHECK-LABEL: func.func @norm(%x: tensor<?x8xf32>) -> tensor<?x8xf32>
func.func @norm(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  // CHECK-NEXT: %w = llm.weight random(1, [8]) : tensor<8xf32>
  %w = llm.weight random(1, [8]) : tensor<8xf32>
  // CHECK-NEXT: %y = llm.rms_norm %x, %w {epsilon = 1.0e-05} : tensor<?x8xf32> loc("mod{{.*}}le.norm")
  %y = llm.rms_norm %x, %w {epsilon = 1e-5} : tensor<?x8xf32> loc("modèle.norm")
  return %y : tensor<?x8xf32>
}
