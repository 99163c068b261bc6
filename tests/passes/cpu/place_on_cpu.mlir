// RUN: npuc-opt %s --pipeline='place-on-cpu' | filecheck %s
// RUN: npuc-opt %s --pipeline='place-on-cpu{copy=true},place-on-cpu{copy=true}' | filecheck %s --check-prefix=COPY

// CHECK:     func.func @forward({{.*}} attributes {target = "cpu", why = "the mode runs the whole model on the CPU"}
// CHECK-NOT: func.func

// COPY:      func.func @forward(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
// COPY:      func.func @forward_cpu({{.*}} attributes {target = "cpu", why = "the mode decodes on the CPU"}
// COPY-NEXT: llm.neg
// COPY-NOT:  func.func
func.func @forward(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %y = llm.neg %x : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}
