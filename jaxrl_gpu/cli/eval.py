"""`jaxrl-gpu eval`."""

from __future__ import annotations

import contextlib

import numpy as np

from jaxrl_gpu.cli import flags, process
from jaxrl_gpu.errors import TrainingError, whole


def main(args: list[str]) -> None:
    flags.call(evaluate_run, args, "eval")


def evaluate_run(
    run_dir: str,
    /,
    episodes: int = 128,
    checkpoint: str = "newest",
    member: int | None = None,
    seed: int = 0,
    trust: bool = False,
) -> None:
    """Print the mean return of a run's deterministic policy, with a 95% confidence interval.

    Args:
        run_dir: The run.
        episodes: How many to play.
        checkpoint: newest, best (by evaluation) or a step.
        member: Which of a population. None: the one with the best last evaluation.
        seed: Decides the episodes' starts.
        trust: Import the run's own agent or environment, which runs their code.
    """
    import jax
    from scipy import stats

    from jaxrl_gpu.envs import Vectorize
    from jaxrl_gpu.envs.host.base import HostTask
    from jaxrl_gpu.evaluation import evaluate
    from jaxrl_gpu.run import collector, saved

    process.cache_compilations()
    episodes, seed = whole("episodes", episodes, 2), whole("seed", seed, 0)
    policy = saved.load_policy(run_dir, checkpoint=checkpoint, member=member, trust=trust)
    task, key = saved.load_task(run_dir, trust), jax.random.key(seed)
    if isinstance(task, HostTask):
        with contextlib.closing(collector.evaluation_envs(task, episodes)) as envs:
            played = collector.play(policy, envs, key, episodes)
    else:
        played = jax.device_get(evaluate(policy, Vectorize(task, episodes), key))
    returns, lengths = (np.asarray(a, float)[played.valid] for a in played[:2])
    if len(returns) < 2:
        raise TrainingError(
            f"The physics diverged in {episodes - len(returns)} of {episodes} episodes."
        )
    mean, margin = returns.mean(), stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
    print(
        f"Return {mean:.2f} ± {margin:.2f} (95% confidence interval {mean - margin:.2f} to "
        f"{mean + margin:.2f}) over {len(returns)} episodes of mean length {lengths.mean():.1f}"
    )
    if len(returns) < episodes:
        print(f"The physics diverged in {episodes - len(returns)} more, which are left out.")
