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
