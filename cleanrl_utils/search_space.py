"""What `--search` asks for, as Optuna's distributions, and a drawn value as the text of a flag."""

import math
import re
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from cleanrl_utils.harness.errors import UserError, require

KINDS = ("uniform", "log", "int", "logint")


def distribution(flag: str, values: list[str]) -> BaseDistribution:
    where = f"--search {flag}={','.join(values)}"
    forms = f"{where}: write a list such as 32,64, or KIND:LOW:HIGH with a kind of {', '.join(KINDS)}"
    if len(values) > 1:
        require(not any(re.match(rf"({'|'.join(KINDS)}):", value) for value in values), forms)
        return CategoricalDistribution(values)
    kind, *ends = values[0].split(":")
    require(kind in KINDS, forms)
    try:
        low, high = map(float, ends)
    except ValueError:
        raise UserError(f"{where}: write {kind}:LOW:HIGH, with two numbers") from None
    require(math.isfinite(high - low) and low < high, f"{where}: LOW must be below HIGH, and both finite")
    log = kind.startswith("log")
    require(low > 0 or not log, f"{where}: a logarithmic range must start above 0")
    if kind in ("uniform", "log"):
        return FloatDistribution(low, high, log=log)
    require(low.is_integer() and high.is_integer(), f"{where}: LOW and HIGH must be whole numbers")
    return IntDistribution(int(low), int(high), log=log)


def as_text(value: Any, drawn_from: BaseDistribution) -> str:
    """A fraction keeps three digits, and more in a narrow range such as 0.99 to 0.999."""
    if not isinstance(drawn_from, FloatDistribution):
        return str(value)
    low, high = drawn_from.low, drawn_from.high
    digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
    return str(min(max(float(f"{value:.{digits}g}"), low), high))
