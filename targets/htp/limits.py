"""What a device is documented to need, and the x86 compiler never objects to.

docs/reference/device-limits.md gives the source of each.
"""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.sizes import size_text
from npuc.targets.socs import Soc

SESSION_BYTES = 3_750_000_000
"""What one session of the NPU can address. A context binary and its buffers must fit in one."""
ADVISED_CONTEXT_BYTES = 3 * 10**9
FIRST_TO_SHARE_WEIGHTS = 73
FIRST_WITH_BLOCKS = 69
FIRST_WITH_GENIE = 73
_FIRST_KNOWN_WITH_SESSIONS = 73


def with_vtcm(soc: Soc, vtcm_mb: int | None) -> Soc:
    """The chip as a graph sees it that may use only so much of its VTCM."""
    if vtcm_mb is not None and not 1 <= vtcm_mb <= soc.vtcm_mb:
        raise InputError(
            f"{soc.name} has {soc.vtcm_mb} MB of VTCM, so a graph cannot use {vtcm_mb} MB",
            help=f"ask for 1 to {soc.vtcm_mb}",
        )
    return attrs.evolve(soc, vtcm_mb=vtcm_mb) if vtcm_mb else soc


def count_sessions(contexts: Iterable[int]) -> int:
    """The backend puts each context into the first session that has room for it."""
    sessions: list[int] = []
    for size in contexts:
        roomy = (at for at, used in enumerate(sessions) if used + size <= SESSION_BYTES)
        if (at := next(roomy, None)) is None:
            sessions.append(size)
        else:
            sessions[at] += size
    return len(sessions)


def session_warnings(contexts: Sequence[int], soc: Soc, *remedies: str) -> Iterator[Diagnostic]:
    """`contexts` are the bytes that each binary needs, with its buffers."""
    if (count := count_sessions(contexts)) > 1:
        known = soc.arch >= _FIRST_KNOWN_WITH_SESSIONS
        yield Diagnostic(
            f"the shards need about {size_text(sum(contexts))} on the NPU, which takes {count} "
            f"sessions of {size_text(SESSION_BYTES)}, and only some chips have more than one",
            "warning",
            notes=(
                "Qualcomm does not say which, but publishes 7B models for flagships "
                f"from HTP v{_FIRST_KNOWN_WITH_SESSIONS} on"
                if known
                else f"none is known on {soc}, so expect the bundle not to load",
            ),
            help=remedies,
        )
    if (largest := max(contexts, default=0)) > ADVISED_CONTEXT_BYTES:
        yield Diagnostic(
            f"one shard needs about {size_text(largest)} on the NPU, and Qualcomm advises less "
            f"than {size_text(ADVISED_CONTEXT_BYTES)}",
            "warning",
            help=("compile with a smaller --max-shard-size",),
        )
