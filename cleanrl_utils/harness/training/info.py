"""The values of `--log-info`, where some episodes end without them."""

import numpy as np

SUCCESS = ("is_success", "success")


class EpisodeInfo:
    """Many environments set a flag only when it is true. A key is a flag while it has been nothing but 0 or 1."""

    def __init__(self) -> None:
        self.is_flag = dict.fromkeys(SUCCESS, True)

    def complete(self, key: str, values: np.ndarray) -> np.ndarray:
        """With 0 where a flag is missing. Any other missing number stays NaN."""
        known = np.isfinite(values)
        if known.any():
            self.is_flag[key] = self.is_flag.get(key, True) and bool(np.isin(values[known], (0, 1)).all())
        return np.where(known, values, 0) if self.is_flag.get(key) else values
