"""Returns and advantage estimators."""

from jaxreplay.returns.advantages import Estimate, gae, monte_carlo_advantage, td_advantage, vtrace
from jaxreplay.returns.sums import discounted_returns, episode_totals
from jaxreplay.returns.targets import lambda_returns, n_step_returns, retrace

__all__ = [
    "Estimate",
    "discounted_returns",
    "episode_totals",
    "gae",
    "lambda_returns",
    "monte_carlo_advantage",
    "n_step_returns",
    "retrace",
    "td_advantage",
    "vtrace",
]
