// RUN: npuc-opt %s --pipeline=compensate-weights | filecheck %s
// RUN: npuc-opt %s --pipeline='compensate-weights{blocks=q4_0}' | filecheck %s --check-prefix=CPU

func.func @f(%x: tensor<?x32xf32>) -> tensor<?x2xf32> {
  // CHECK: %w0 = llm.weight blob({{.*}}!qdq.q<s8, axis 0, blocks 2,
  // CPU: %w0 = llm.weight from_blocks(blob({{.*}}), "q4_0", 32) : tensor<8x32xf32>
  %w0 = llm.weight random(0, [8, 32]) : tensor<8x32xf32>
  %a = llm.linear %x, %w0 {precision = "w4a16-b16"} : tensor<?x8xf32>
  // CHECK: %w1 = llm.weight blob({{.*}}!qdq.q<s8, axis 0, scales {{.*}}, bits 4>
  // CPU: %w1 = llm.weight random(1, [2, 8])
  %w1 = llm.weight random(1, [2, 8]) : tensor<2x8xf32>
  %b = llm.linear %a, %w1 {precision = "w4a16-pc"} : tensor<?x2xf32>
  func.return %b : tensor<?x2xf32>
}
