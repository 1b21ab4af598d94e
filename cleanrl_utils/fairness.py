"""What makes a comparison of two experiments unfair."""

from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.runs import Run, reaches
from cleanrl_utils.analysis.tables import counted


def budget(run: Run) -> int:
    """The steps that the run was given, or if it has not used them up, those that it took."""
    if run.finished and run.settings.get("total_timesteps"):
        return int(float(run.settings["total_timesteps"]))
    return run.log.last_step


def span(steps: list[int]) -> str:
    return f"{min(steps):,}" if min(steps) == max(steps) else f"{min(steps):,} to {max(steps):,}"


def objections(ours: Experiment, theirs: Experiment, env_ids: list[str]) -> list[str]:
    """Each is a clause of the verdict."""
    found = []
    for env_id in env_ids:
        our_steps, their_steps = ([budget(run) for run in side.runs[env_id]] for side in (ours, theirs))
        if not reaches(min(our_steps + their_steps), max(our_steps + their_steps)):
            found.append(f"their budgets differ ({span(our_steps)} and {span(their_steps)} steps)")
            break
    for side, other in [(ours, theirs), (theirs, ours)]:
        if side.example.settings.get("init_from") and not other.example.settings.get("init_from"):
            found.append(f"only {side.label} began from a trained agent")
        if side.example.settings.get("extended") not in (None, other.example.settings.get("extended")):
            found.append(f"the budget of {side.label} was raised in mid-run")
        if count := side.count_left_out([*ours.runs, *theirs.runs]):
            found.append(f"it leaves out {counted(count, 'run')} of {side.label}")
    return found
