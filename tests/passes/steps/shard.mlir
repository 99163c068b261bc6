// RUN: npuc-opt %s --pipeline=shard | filecheck %s --check-prefix=WHOLE
// RUN: npuc-opt %s --pipeline='shard{max-size=3100}' | filecheck %s --check-prefix=EVEN
// RUN: npuc-opt %s --pipeline='shard{max-size=600}' --check-results | filecheck %s --check-prefix=SPLIT
// RUN: not npuc-opt %s --pipeline='shard{max-size=40}' 2>&1 | filecheck %s --check-prefix=TINY
// RUN: not npuc-opt %s --pipeline='shard{max-size=big}' 2>&1 | filecheck %s --check-prefix=WORD

// WHOLE-NOT: binary

// Three of the four would fit, but two and two is more even. No cut crosses the residual branch.
// EVEN: llm.embedding {{.*}} {binary = 0}
// EVEN: %a = llm.linear {{.*}} {binary = 0}
// EVEN: %sum = llm.add {{.*}} {binary = 0}
// EVEN: %b = llm.linear {{.*}} {binary = 1}
// EVEN: %logits = llm.linear {{.*}} {binary = 1}

// SPLIT: %table.part0 = llm.weight slice(random(0, [16, 16]), 1, 0, 8) : tensor<16x8xf32>
// SPLIT: %x.part1 = llm.embedding {{.*}} {binary = 1}
// SPLIT: %x = llm.concat %x.part0, %x.part1
// SPLIT: %head.part1 = llm.weight slice(random(3, [16, 16]), 0, 8, 16) : tensor<8x16xf32>
// SPLIT: %logits = llm.concat {{.*}} binary = 7}

// TINY: cannot be cut to fit a shard
// TINY: help: raise --max-shard-size
// WORD: the shard size is not a size: 'big'
func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x16xf32> {
  %table = llm.weight random(0, [16, 16]) : tensor<16x16xf32>
  %x = llm.embedding %table, %tokens : tensor<?x16xf32>
  %first = llm.weight random(1, [16, 16]) : tensor<16x16xf32>
  %a = llm.linear %x, %first : tensor<?x16xf32>
  %sum = llm.add %x, %a : tensor<?x16xf32>
  %second = llm.weight random(2, [16, 16]) : tensor<16x16xf32>
  %b = llm.linear %sum, %second : tensor<?x16xf32>
  %head = llm.weight random(3, [16, 16]) : tensor<16x16xf32>
  %logits = llm.linear %b, %head : tensor<?x16xf32>
  func.return %logits : tensor<?x16xf32>
}
