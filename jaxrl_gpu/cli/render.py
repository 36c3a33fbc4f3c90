"""`jaxrl-gpu render`."""

import importlib.util

from jaxrl_gpu.cli import process
from jaxrl_gpu.cli.output import checked, writing
from jaxrl_gpu.errors import whole, within


def main(
    run_dir: str,
    /,
    output: str | None = None,
    seconds: float | None = None,
    checkpoint: str = "newest",
    member: int | None = None,
    seed: int = 0,
    trust: bool = False,
) -> None:
    """Make a video of a run's deterministic policy. It needs no display.

    Args:
        run_dir: The run.
        output: An .mp4 or .gif file. None: policy.mp4 in the run, or without the video extra a GIF.
        seconds: How long to play. None: one episode.
        checkpoint: newest, best (by evaluation) or a step.
        member: Which of a population. None: the one with the best last evaluation.
        seed: Decides the start.
        trust: Import the run's own agent or environment, which runs their code.
    """
    from jaxrl_gpu.report.video import Film
    from jaxrl_gpu.storage import saved

    process.cache_compilations()
    if seconds is not None:
        within("seconds", seconds, 0, 3600, above=True)
    policy = saved.load_policy(run_dir, checkpoint=checkpoint, member=member, trust=trust)
    name = "policy.mp4" if importlib.util.find_spec("imageio_ffmpeg") else "policy.gif"
    path = checked(output or saved.locate(run_dir)[0].path / name, (".mp4", ".gif"))
    gif = path.suffix.lower() == ".gif"
    task = saved.load_task(run_dir, trust)
    film = Film(policy, task, seconds, fps=25 if gif else 34, seed=whole("seed", seed, 0))
    with writing(path) as partial:
        if gif:
            partial.write_bytes(film.animation("GIF"))
        else:
            film.write_mp4(partial)
