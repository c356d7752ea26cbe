"""Chooses the pool size and the number of steps that fit a time budget. It measures nothing."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

# A pool of this size has most of the benefit of a larger one, so it has priority over the steps.
PRIORITY_POOL_SIZE = 300
NEGLIGIBLE_STEP_FRACTION = 0.05  # A larger pool may always cost this fraction of the steps.


class WorkPlan(NamedTuple):
    """The size of a run.

    Attributes:
      pool_size: The value of `data.pool_size`.
      steps: The value of `train.steps`; 0 if no network is trained.
      seconds: The estimated duration of the remaining work.
    """

    pool_size: int
    steps: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class WorkCosts:
    """The durations of the plans that a run can choose from. One of the mappings may be empty.

    Attributes:
      seconds_without_network: The duration of a run that trains no network, by pool size.
      seconds_with_network: The duration of a run that trains one, except its steps, by pool size.
      step_seconds: The duration that each step adds.
      min_steps: The fewest steps for which a network is trained.
      max_steps: The number of steps without a time limit.
    """

    seconds_without_network: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seconds_with_network: Mapping[int, float] = dataclasses.field(default_factory=dict)
    step_seconds: float = 0.0
    min_steps: int = 0
    max_steps: int = 0

    def make_plan(self, pool_size: int, steps: int) -> WorkPlan:
        """Returns the plan of that size, with its duration."""
        seconds = (self.seconds_with_network if steps else self.seconds_without_network)[pool_size]
        return WorkPlan(
            pool_size=pool_size, steps=steps, seconds=seconds + steps * self.step_seconds
        )

    @property
    def full_plan(self) -> WorkPlan:
        """The plan without a time limit."""
        if self.seconds_with_network:
            return self.make_plan(max(self.seconds_with_network), self.max_steps)
        return self.make_plan(max(self.seconds_without_network), 0)

    @property
    def shortest_plan(self) -> WorkPlan:
        """The plan that takes the least time and, of several, has the largest pool."""
        plans = [self.make_plan(size, 0) for size in self.seconds_without_network]
        plans = plans or [self.make_plan(s, self.min_steps) for s in self.seconds_with_network]
        return min(plans, key=lambda plan: (plan.seconds, -plan.pool_size))


def choose_plan(costs: WorkCosts, budget_seconds: float) -> WorkPlan:
    """Returns the best plan that takes at most `budget_seconds`, or else the shortest plan.

    The budget goes first to a pool of `PRIORITY_POOL_SIZE`, and then to a network with
    `costs.min_steps`. Beyond that, the pool and the steps get equal fractions of their maxima.

    Args:
      costs: The durations of the possible plans.
      budget_seconds: The time that remains of `train.time_limit`.
    """
    if costs.full_plan.seconds <= budget_seconds:
        return costs.full_plan
    network_plans = []
    for pool_size, seconds in sorted(costs.seconds_with_network.items()):
        steps = math.floor((budget_seconds - seconds) / max(costs.step_seconds, 1e-9))
        if steps >= costs.min_steps:
            network_plans.append(costs.make_plan(pool_size, min(steps, costs.max_steps)))

    max_pool_size = costs.full_plan.pool_size
    min_pool_size = min(PRIORITY_POOL_SIZE, max_pool_size)
    if plans := [plan for plan in network_plans if plan.pool_size >= min_pool_size]:
        balanced = [
            plan
            for plan in plans
            if plan.steps * max_pool_size >= plan.pool_size * costs.max_steps
            or plan.steps >= (1 - NEGLIGIBLE_STEP_FRACTION) * plans[0].steps
        ]
        return balanced[-1]
    plans = [costs.make_plan(size, 0) for size in sorted(costs.seconds_without_network)]
    plans = [plan for plan in plans if plan.seconds <= budget_seconds] or network_plans
    return plans[-1] if plans else costs.shortest_plan


def plan_schedule(steps: int, step_multiple: int, checkpoint_count: int) -> dict[str, int]:
    """Rounds a number of steps, and gives the intervals of its logs and checkpoints.

    Args:
      steps: The number of steps that fit.
      step_multiple: The steps in one call of the compiled program, which divides every result.
      checkpoint_count: The approximate number of checkpoints.

    Returns:
      `train.steps`, `train.log_every` and `train.checkpoint_every`.
    """
    log_every = max(steps // (100 * step_multiple), 1) * step_multiple
    log_count = max(steps // log_every, 1)
    return {
        "train.steps": log_count * log_every,
        "train.log_every": log_every,
        "train.checkpoint_every": math.ceil(log_count / checkpoint_count) * log_every,
    }


def format_duration(seconds: float) -> str:
    """Returns a duration in the unit that suits it, such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 180:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
