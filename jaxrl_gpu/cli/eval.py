"""`jaxrl-gpu eval`."""

import contextlib

import numpy as np

from jaxrl_gpu.cli.common import process
from jaxrl_gpu.cli.common.flags import EnvOptions
from jaxrl_gpu.errors import check_int


def main(
    run_dir: str,
    /,
    episodes: int = 128,
    checkpoint: str = "newest",
    member: int | None = None,
    seed: int = 0,
    trust: bool = False,
    env: str | None = None,
    env_options: EnvOptions = None,
) -> None:
    """Print the mean return of a run's deterministic policy, with a 95% confidence interval.

    It plays where the run evaluates. --env-options.NAME VALUE changes an option there.

    Args:
        run_dir: The run.
        episodes: How many to play.
        checkpoint: newest, best (by evaluation) or a step.
        member: Which of a population. None: the one with the best last evaluation.
        seed: Decides the episodes' starts.
        trust: Import the run's own agent or environment, which runs their code.
        env: Play in this environment instead. --eval-env and --eval-env-options mean the same.
    """
    import jax
    from scipy import stats

    from jaxrl_gpu.core.evaluation import evaluate, note_cuts
    from jaxrl_gpu.engines import stepwise
    from jaxrl_gpu.envs import Vectorize
    from jaxrl_gpu.envs.host.base import HostTask
    from jaxrl_gpu.storage import loading

    process.cache_compilations()
    episodes, seed = check_int("episodes", episodes, 2), check_int("seed", seed, 0)
    policy = loading.load_policy(run_dir, checkpoint=checkpoint, member=member, trust=trust)
    task, key = loading.load_task(run_dir, trust, env, env_options), jax.random.key(seed)
    if isinstance(task, HostTask):
        with contextlib.closing(stepwise.simulators(task, episodes)) as envs:
            played = stepwise.evaluate(policy, envs, key, episodes)
    else:
        played = jax.device_get(evaluate(policy, Vectorize(task, episodes), key))
        note_cuts(played, task)
    returns, lengths = np.asarray([played.returns, played.lengths], float)
    mean, margin = returns.mean(), stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
    print(
        f"Return {mean:.2f} ± {margin:.2f} (95% confidence interval {mean - margin:.2f} to "
        f"{mean + margin:.2f}) over {len(returns)} episodes of mean length {lengths.mean():.1f}"
    )
    if diverged := np.sum(~played.valid):
        print(f"The physics diverged in {diverged} of them, which count with what they had earned.")
