"""1,024 Ants with observation, reward and resets, against Brax's own wrapped environment."""

from __future__ import annotations

import jaxrl_gpu as jrl
from benchmarks import brax_peer, timing


def main(*backends: str) -> None:
    for backend in backends or ("spring", "positional", "mjx"):
        ours = jrl.make("brax/ant", backend=backend)
        theirs = brax_peer.environment("ant", backend, wrapped=True)
        contenders = {
            "fuse=False": timing.stepping(jrl.make(ours, fuse=False), 1024, 10),
            "Brax": timing.wrapped_stepping(theirs, 1024, 10),
            "fused": timing.stepping(ours, 1024, 100),
        }
        found = timing.rates(contenders)
        timing.compare(f"Stepping Ant, {backend}", found, "fused", "Brax", 60)
        timing.compare(f"Stepping Ant, {backend}", found, "fuse=False", "Brax", 1)
