// RUN: npuc-opt %s --pipeline='assign-precision{precision=w4a16-b64},assign-precision{precision=w8a8 modules=layers.1}' | filecheck %s
// RUN: not npuc-opt %s --pipeline='assign-precision{modules=upproj}' 2>&1 | filecheck %s --check-prefix=SLIP

// SLIP: no projection's module matches 'upproj'
// SLIP: did you mean 'up_proj'?
func.func @f(%x: tensor<?x64xf32>) -> tensor<?x8xf32> {
  %w0 = llm.weight random(0, [48, 64]) : tensor<48x64xf32>
  // CHECK: {precision = "w4a16-b64"}
  %a = llm.linear %x, %w0 : tensor<?x48xf32> loc("model.layers.0.up_proj")
  %w1 = llm.weight random(1, [48, 48]) : tensor<48x48xf32>
  // CHECK: {precision = "w8a8"}
  %b = llm.linear %a, %w1 : tensor<?x48xf32> loc("model.layers.1.up_proj")
  %w2 = llm.weight random(2, [8, 48]) : tensor<8x48xf32>
  // "layers.1" is not "layers.10", and 48 inputs take blocks of 16.
  // CHECK: {precision = "w4a16-b16"}
  %c = llm.linear %b, %w2 : tensor<?x8xf32> loc("model.layers.10.up_proj")
  func.return %c : tensor<?x8xf32>
}
