"""Finding short conjunctions of facts that tell refused nodes from accepted ones.

Sequential covering: a beam search finds the rule that explains the most refusals and next to no
acceptances, those refusals are set aside, and it starts again. Sets of samples are bit masks.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from npuc.targets.htp.rules.facts import Facts, Value
from npuc.targets.htp.rules.table import Condition, Conditions

_BEAM = 10
_LONGEST = 8
_LEAST_SUPPORT = 4
_PLAIN = 3
_WRONG_REFUSAL = 4.0
_CONDITION_COST = 0.22
# Facts with many values fit noise easily, so they must explain more to be worth naming.
_COSTLY = ("maker", "reader", "width", "rows", "columns", "inner", "size", "axis_depth", "k")
_PLAINEST = ("arch", "rank", "type", "encoding", "source", "centred", "recoded", "float")


def _cost(condition: Condition) -> float:
    name = condition.fact.rpartition(".")[2]
    is_unit = condition.relation == "<=" and condition.value == 1
    weight = 2.5 if name in _COSTLY and not is_unit else 1 if name in _PLAINEST else 1.15
    return _CONDITION_COST * weight * (1.1 if condition.relation == "!=" else 1)


def is_plain(rule: Conditions) -> bool:
    """Whether it reads like a cause. A long rule, or one with sizes in it, is a fitted curve."""
    return len(rule) <= _PLAIN and all(_cost(each) < 2 * _CONDITION_COST for each in rule)


def _conditions(samples: Sequence[Facts]) -> dict[Condition, int]:
    """Every condition worth trying, with the samples of which it holds."""
    places: dict[str, dict[Value, bytearray]] = defaultdict(dict)
    for index, facts in enumerate(samples):
        for fact, value in facts.items():
            if value not in places[fact]:
                places[fact][value] = bytearray(len(samples) // 8 + 1)
            places[fact][value][index >> 3] |= 1 << (index & 7)
    found = {}
    for fact, by_value in places.items():
        masks = {value: int.from_bytes(by_value[value], "little") for value in sorted(by_value)}
        known, below = sum(masks.values()), 0
        for value, mask in masks.items():
            if isinstance(value, str):
                found[Condition(fact, "=", value)] = mask
                if len(masks) > 2:
                    found[Condition(fact, "!=", value)] = known - mask
                continue
            if below:
                found[Condition(fact, ">=", value)] = known - below
            below += mask
            if below != known:
                found[Condition(fact, "<=", value)] = below
    cheapest = {mask: c for c, mask in sorted(found.items(), key=lambda item: -_cost(item[0]))}
    return {condition: mask for mask, condition in cheapest.items()}


class _Search:
    def __init__(self, refused: Collection[Facts], accepted: Collection[Facts]) -> None:
        self.masks = _conditions([*refused, *accepted])
        self.costs = {condition: _cost(condition) for condition in self.masks}
        self.everything = (1 << len(refused) + len(accepted)) - 1
        self.refused = self.left = (1 << len(refused)) - 1
        self.accepted = self.everything - self.refused

    def covered(self, rule: Collection[Condition]) -> int:
        mask = self.everything
        for condition in rule:
            mask &= self.masks[condition]
        return mask

    def worth(self, rule: Collection[Condition]) -> float:
        mask = self.covered(rule)
        gain = (mask & self.left).bit_count() + 0.01 * math.sqrt((mask & self.refused).bit_count())
        loss = _WRONG_REFUSAL * (mask & self.accepted).bit_count()
        return (
            gain
            - loss
            - sum(self.costs[condition] for condition in rule) * (1 + math.sqrt(gain) / 4)
        )

    def pruned(self, rule: frozenset[Condition]) -> frozenset[Condition]:
        while rule:
            shorter = max((rule - {condition} for condition in sorted(rule)), key=self.worth)
            if self.worth(shorter) < self.worth(rule):
                break
            rule = shorter
        return rule

    def best_rule(self, seed: int) -> frozenset[Condition]:
        """The best rule that covers the samples in `seed`."""
        usable = [(c, m, self.costs[c]) for c, m in self.masks.items() if m & seed == seed]
        beam: list[frozenset[Condition]] = [frozenset()]
        finished = list(beam)
        for depth in range(_LONGEST):
            scored: dict[tuple[int, int], tuple[float, frozenset[Condition]]] = {}
            for rule in beam:
                mask = self.covered(rule)
                right, wrong = mask & self.left, mask & self.accepted
                spent = sum(self.costs[condition] for condition in rule)
                for condition, holds, cost in usable if wrong else ():
                    if (hits := right & holds) and (misses := wrong & holds) != wrong:
                        good, bad = hits.bit_count(), misses.bit_count()
                        purity = math.log(good / (good + bad))
                        score = math.log(good) + purity * (0.7 + 0.3 * depth) - spent - cost
                        if score > scored.get((hits, misses), (-math.inf,))[0]:
                            scored[hits, misses] = score, rule | {condition}
            ranked = sorted(scored.values(), key=lambda pair: -pair[0])
            beam = [rule for _, rule in ranked[:_BEAM]]
            finished += beam
        return self.pruned(max(finished, key=self.worth))


def induce(refused: Collection[Facts], accepted: Collection[Facts]) -> list[Conditions]:
    """Rules that together cover the refused samples, the most general first."""
    if not refused:
        return []
    search, rules, hopeless = _Search(refused, accepted), [], 0
    while open_samples := search.left & ~hopeless:
        seed = open_samples & -open_samples
        rule = max(search.best_rule(0), search.best_rule(seed), key=search.worth)
        support = (search.covered(rule) & search.left).bit_count()
        is_costly = any(c.fact.endswith(("maker", "reader")) for c in rule)
        if search.worth(rule) > 0 and support >= (_LEAST_SUPPORT if is_costly else 1):
            rules.append(rule)
            search.left &= ~search.covered(rule)
        else:
            hopeless |= seed
    for rule in reversed(list(rules)):
        others = 0
        for other in rules:
            others |= search.covered(other) if other is not rule else 0
        if not search.covered(rule) & search.refused & ~others:
            rules.remove(rule)
    return [tuple(sorted(rule)) for rule in rules]
