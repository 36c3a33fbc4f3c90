"""The hooks through which a run shows its progress."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config
    from jaxrl_gpu.population import Row


class Monitor:
    """Is told how a run is going. This one shows nothing."""

    def stage(self, text: str) -> None:
        """Something that takes a while has begun."""

    def begin(self, config: "Config", stepping: str, step: int, total: int) -> None:
        """Training begins."""

    def advance(self, step: int) -> None:
        """A chunk has ended."""

    def log(self, rows: "list[Row]") -> None:
        """There is a new row of metrics for each member."""
