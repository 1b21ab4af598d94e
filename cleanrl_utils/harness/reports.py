"""What is said and written of an evaluation."""

import csv
from pathlib import Path

import numpy as np

from cleanrl_utils.harness.errors import Diverged
from cleanrl_utils.harness.evaluation import Scores
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.journal import Journal
from cleanrl_utils.harness.progress import say


def report_scores(journal: Journal, step: int, scores: Scores, video: Path | None, held_out: bool) -> None:
    """For the journal's seed."""
    returns = scores.returns[journal.index]
    if not np.isfinite(returns).all():
        raise Diverged(f"the reward is not finite in the evaluation at step {step}")
    known = {key: values[journal.index][np.isfinite(values[journal.index])] for key, values in scores.info.items()}
    info = {key: float(values.mean()) for key, values in known.items() if len(values)}
    prefix = "eval/held_out_" if held_out else "eval/"
    means = {"eval/held_out_return" if held_out else "eval/episodic_return": float(returns.mean())}
    journal.record_evaluation(step, means | {prefix + key: mean for key, mean in info.items()}, video)
    journal.result["held_out_returns" if held_out else "eval_returns"] = returns.tolist()
    if info:
        journal.result["held_out_info" if held_out else "eval_info"] = info

    whose = f"seed {journal.args.seed}, " if journal.args.num_seeds > 1 else ""
    title = "on held-out levels" if held_out else f"evaluation at step {step}"
    more = "".join(f", {key} {mean:.3g}" for key, mean in info.items())
    say(f"{whose}{title}: mean {returns.mean():.2f} of {np.round(returns, 2).tolist()}{more}")
    if video:
        say(f"video: {video}")


def write_episodes(args: RunArgs, scores: Scores) -> None:
    """A row for each episode, added to `--eval-out`."""
    path = Path(str(args.eval_out))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["seed", "episode", "return", *(f"info/{key}" for key in scores.info)])
        for (index, episode), score in np.ndenumerate(scores.returns):
            info = [values[index, episode] for values in scores.info.values()]
            writer.writerow([args.seed + index, episode, score, *info])
