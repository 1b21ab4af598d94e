"""Logging episodes without a bias towards short ones, after the environments have been restarted.

All copies then begin an episode at once, and the short episodes end first. So in the order in which they end, they show
a collapse that never happened. The order in which they began says nothing of their lengths. Each episode therefore
waits for all that began before it, and takes the next of the steps at which episodes ended.
"""

import numpy as np

PATIENCE = 27_000  # An episode that has lasted this many steps is no longer waited for.


class StartOrder:
    def __init__(self, copies: int, columns: int) -> None:
        self.copies = copies
        self.rows = 0  # the steps of each copy since the restart
        self.running_since = np.zeros(copies, int)
        self.starts = np.zeros(0, int)  # of the episodes that wait, counting the steps of all copies
        self.values = np.zeros((0, columns))
        self.end_steps = np.zeros(0, int)
        self.released = 0

    def release(self, over: np.ndarray, end_steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps and values to log now. `values` has a row for each episode that ended where `over` is true."""
        over = over.reshape(-1, self.copies)
        next_rows = self.rows + 1 + np.arange(len(over))[:, None]
        since = np.maximum.accumulate(np.vstack([self.running_since, over * next_rows]))
        starts = since[:-1] * self.copies + np.arange(self.copies)
        self.rows += len(over)
        self.running_since = since[-1]

        starts = np.concatenate([self.starts, starts[over]])
        order = np.argsort(starts)
        awaited = self.running_since[self.running_since > self.rows - PATIENCE]
        count = int(np.sum(starts < awaited.min(initial=self.rows) * self.copies))
        self.starts = starts[order][count:]
        ready, self.values = np.split(np.vstack([self.values, values])[order], [count])
        steps, self.end_steps = np.split(np.concatenate([self.end_steps, end_steps]), [count])
        self.released += count
        return steps, ready
