"""How time and memory grow with the number of environments, and of seeds."""

from __future__ import annotations

import jaxrl_gpu as jrl
from benchmarks import timing
from jaxrl_gpu.engines import programs
from jaxrl_gpu.engines.compiled import CompiledEngine


def _grow(label: str, small: jrl.Config, large: jrl.Config, factor: int) -> None:
    work = {"small": timing.running(small, factor), "large": timing.running(large, 1)}
    timing.compare(f"{label}, speed", timing.rates(work), "large", "small", 1 / 1.25)
    sizes = []
    for config in (small, large):
        engine = timing.engine_of(config)
        assert isinstance(engine, CompiledEngine)
        jitted, agent, seed = programs.Programs(engine._layout), engine._agent, engine._seed
        state = jitted.init.eval_shape(agent, seed, engine._values)
        totals = jitted.totals_shape(agent, state)
        used = jitted.chunk.lower(agent, state, totals, 1).compile().memory_analysis()
        assert used is not None
        sizes.append(used.argument_size_in_bytes + used.temp_size_in_bytes)
    memory = f"{label}, the program's memory [{sizes[0] / 1e6:.0f} to {sizes[1] / 1e6:.0f} MB]"
    timing.verdict(memory, sizes[1] / sizes[0], factor, "×", at_most=True)


def main() -> None:
    ants = jrl.Config(env=jrl.make("brax/ant", backend="spring"), num_envs=1024)
    _grow("From 1,024 to 16,384 Ants", ants, ants.replace(num_envs=16384), 16)
    seeds = jrl.Config(env=jrl.make("classic/CartPole-v1"), num_envs=16, num_seeds=8)
    _grow("From 8 to 80 seeds on CartPole", seeds, seeds.replace(num_seeds=80), 10)
