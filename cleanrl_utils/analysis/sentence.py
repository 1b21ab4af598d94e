"""Put a verdict into words, as the clauses of one sentence."""

from typing import NamedTuple

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.collapse import Collapses, Count
from cleanrl_utils.analysis.tables import counted, format_estimate
from cleanrl_utils.analysis.verdict import Verdict, excludes_zero

MAX_NAMED = 3  # environments for which a clause gives figures


class Names(NamedTuple):
    ours: str
    theirs: str
    unit: str  # of the verdict's main difference
    own_unit: str  # of one environment's difference


def direction(difference: stats.Estimate) -> str:
    return "higher" if difference.value > 0 else "lower"


def environment_clauses(verdict: Verdict, names: Names) -> list[str]:
    """One for the environments in which ours scores lower, and one for higher. Those with too few seeds are apart."""
    groups: dict[tuple[str, bool], dict[str, stats.Estimate]] = {}
    for env_id, own in verdict.own_differences.items():
        if excludes_zero(own.difference):
            groups.setdefault((direction(own.difference), own.enough_seeds), {})[env_id] = own.difference
    clauses = []
    for (way, enough_seeds), differences in groups.items():
        where = ", ".join(differences)
        if not enough_seeds:
            clauses.append(f"in {where}, {names.ours} may score {way}, but there are too few seeds to be sure")
            continue
        clause = f"in {where}, {names.ours} scores {way} than {names.theirs}"
        if len(differences) <= MAX_NAMED:
            clause += f" ({' and '.join(map(format_estimate, differences.values()))} in {names.own_unit})"
        clauses.append(clause)
    return clauses


def out_of(counts: list[Count]) -> str:
    return f"{sum(count.collapsed for count in counts)} of {sum(count.seeds for count in counts)}"


def breakdown(differing: dict[str, Collapses]) -> str:
    """The counts in the environments where they differ most."""
    named = sorted(differing, key=lambda env_id: -abs(differing[env_id].excess))[:MAX_NAMED]
    parts = []
    for env_id in named:
        collapses = differing[env_id]
        parts.append(f"{out_of([collapses.ours])} against {out_of([collapses.theirs])} in {env_id}")
    if unnamed := len(differing) - len(named):
        parts.append(f"and unequal shares in {counted(unnamed, 'more environment')}")
    return ", ".join(parts)


def collapse_clauses(verdict: Verdict, names: Names) -> list[str]:
    """The counts, if their shares differ in any environment."""
    differing = {env_id: collapses for env_id, collapses in verdict.collapses.items() if collapses.excess != 0}
    if not differing:
        return []
    ours = out_of([collapses.ours for collapses in verdict.collapses.values()])
    theirs = out_of([collapses.theirs for collapses in verdict.collapses.values()])
    counts = f"{ours} seeds of {names.ours} collapsed, against {theirs} of {names.theirs}"
    if len(verdict.collapses) > 1:
        counts += f" ({breakdown(differing)})"
    if verdict.collapse_excess == 0:
        return [f"{counts}, which may be chance"]
    return [f"{names.ours} collapses {'more' if verdict.collapse_excess > 0 else 'less'} often: {counts}"]


def seeds_advice(seeds: int | None) -> str:
    amount = f"about {seeds:,}" if seeds else f"not even {stats.MAX_SEEDS:,}"
    return f"{amount} seeds of each would detect a difference of this size"


def verdict_clauses(verdict: Verdict, names: Names, seeds_needed: int | None) -> list[str]:
    """If the main difference is not clear, any other finding comes first, so that no change passes as harmless."""
    findings = environment_clauses(verdict, names) + collapse_clauses(verdict, names)
    if verdict.difference.low is None:
        undecided = f"with one seed there is no interval, so {names.ours} and {names.theirs} cannot be told apart"
        return [*findings, f"{undecided} overall"] if findings else [undecided]
    size = f"the difference is {format_estimate(verdict.difference)} in {names.unit}"
    if excludes_zero(verdict.difference):
        return [f"{names.ours} scores {direction(verdict.difference)} than {names.theirs}: {size}", *findings]
    if not findings:
        return [f"{names.ours} does not clearly differ from {names.theirs}: {size}", seeds_advice(seeds_needed)]
    advice = [seeds_advice(seeds_needed)] if seeds_needed else []
    return [*findings, f"the overall score is inconclusive: {size}", *advice]
