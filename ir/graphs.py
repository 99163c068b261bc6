"""Questions about the data flow of a function."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from xdsl.ir import Operation, OpResult, SSAValue


def producers(op: Operation) -> Iterator[Operation]:
    return (operand.op for operand in op.operands if isinstance(operand, OpResult))


def users(value: SSAValue) -> Iterator[Operation]:
    return (use.operation for use in value.uses)


def regions(
    ops: Iterable[Operation], group_of: Callable[[Operation], Hashable]
) -> list[list[Operation]]:
    """Ops, given in program order, gathered into runs of one group that can run in turn.

    An op joins its group's last region, unless it reads from a later one. So every value flows
    forwards, and regions never form a cycle. Values from outside `ops` count as ready.
    """
    found: list[list[Operation]] = []
    index_of: dict[Operation, int] = {}
    last_of: dict[Hashable, int] = {}
    for op in ops:
        group = group_of(op)
        needed = max((index_of.get(producer, 0) for producer in producers(op)), default=0)
        if last_of.get(group, -1) < needed:
            last_of[group] = len(found)
            found.append([])
        index_of[op] = last_of[group]
        found[last_of[group]].append(op)
    return found
