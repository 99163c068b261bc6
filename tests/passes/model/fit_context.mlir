// RUN: npuc-opt %s --pipeline='fit-context{context=16}' | filecheck %s --check-prefix=SHORT
// RUN: npuc-opt %s --pipeline='fit-context{context=17}' | filecheck %s --check-prefix=LONG

func.func @f(%x: tensor<?x2xf32>, %positions: tensor<?xi32>) -> tensor<?x2xf32> {
  %short = llm.neg %x : tensor<?x2xf32>
  %long = llm.exp %x : tensor<?x2xf32>
  %y = llm.by_length %short, %long, %positions {limit = 16} : tensor<?x2xf32>
  func.return %y : tensor<?x2xf32>
}

// SHORT:      %short = llm.neg
// SHORT-NEXT: func.return %short

// LONG-NOT:   llm.neg
// LONG:       %long = llm.exp
// LONG-NEXT:  func.return %long

func.func @rope(%positions: tensor<?xi32>) -> (tensor<?x1xf32>, tensor<?x1xf32>) {
  %c, %s = step.rope_table %positions {frequencies = [1.0]} : tensor<?x1xf32>, tensor<?x1xf32>
  %lc, %ls = step.rope_table %positions {frequencies = [0.25]} : tensor<?x1xf32>, tensor<?x1xf32>
  %cos = llm.by_length %c, %lc, %positions {limit = 16} : tensor<?x1xf32>
  %sin = llm.by_length %s, %ls, %positions {limit = 16} : tensor<?x1xf32>
  func.return %cos, %sin : tensor<?x1xf32>, tensor<?x1xf32>
}

// SHORT:      %c, %s = step.rope_table %positions {frequencies = [1.0]}
// SHORT-NEXT: func.return %c, %s

// LONG:       func.func @rope
// LONG-NEXT:  %[[COS:.*]], %[[SIN:.*]] = step.rope_table %positions {frequencies = [1.0], long_frequencies = [0.25], limit = 16}
// LONG-NEXT:  func.return %[[COS]], %[[SIN]]
