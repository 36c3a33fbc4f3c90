"""Simple drawings, for an environment's `render`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 480, 360
_OVERSAMPLING = 2


class Canvas:
    """A picture that shows `width` of the world's units around `centre`, with y upwards."""

    def __init__(self, width: float, centre: tuple[float, float] = (0, 0)) -> None:
        from PIL import Image, ImageDraw

        self._image = Image.new("RGB", (_OVERSAMPLING * WIDTH, _OVERSAMPLING * HEIGHT), "white")
        self._draw, self._centre = ImageDraw.Draw(self._image), np.array(centre, float)
        self._scale = self._image.width / width

    def line(self, points: Iterable[ArrayLike], thickness: float, colour: str = "#263238") -> None:
        """A line with round ends through `(x, y)` points. One point makes a disc."""
        offsets = (np.array(list(points), float) - self._centre) * [self._scale, -self._scale]
        places = np.clip(np.nan_to_num(offsets), -1e4, 1e4) + np.array(self._image.size) / 2
        radius = thickness * self._scale / 2
        self._draw.line(places.ravel().tolist(), colour, max(round(2 * radius), 1))
        for place in places:
            self._draw.ellipse([*(place - radius), *(place + radius)], colour)

    def pixels(self) -> np.ndarray:
        return np.array(self._image.reduce(_OVERSAMPLING))
