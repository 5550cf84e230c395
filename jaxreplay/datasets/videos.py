"""The frames of an MP4 file, by their times."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay.base.types import HostArray
from jaxreplay.datasets.libraries import require


class Video:
    """It stays open from one episode to the next, since opening a file takes time for each frame in it."""

    def __init__(self, path: Path, fps: float, pixel_format: str) -> None:
        av = require("av", extra="lerobot")
        self._margin, self._pixel_format = 0.5 / fps, pixel_format
        # With the format given, FFmpeg cannot take the file for a playlist and open what that names.
        self._container = av.open(str(path), format="mp4")
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._decoded: Iterator[Any] = iter(())
        self._latest: collections.deque[Any] = collections.deque(maxlen=2)  # the frames that were decoded last

    def frames(self, times: HostArray, end: float) -> Iterator[HostArray]:
        """The frame nearest to each time, in seconds. From `end` on, the frames are another episode's."""
        for row, time in enumerate(times.tolist()):
            frame = self._nearest(time)
            if frame is None or not time - self._margin <= frame.time < min(time + self._margin, end - self._margin):
                raise ValueError(f"it has too few frames: none at {time:.3f} s, for row {row} of {len(times)}")
            yield self._reformatter.reformat(frame, format=self._pixel_format).to_ndarray()

    def close(self) -> None:
        self._container.close()

    def _nearest(self, time: float) -> Any:
        """Decodes on if that frame is at most a second ahead, and otherwise from the key frame before it.

        A video may have more frames than the dataset has rows, so the first within the margin need not be the one.
        """
        latest = self._latest
        if not (latest and latest[0].time <= time < latest[-1].time + 1):
            stream = self._container.streams.video[0]
            self._container.seek(int((time - self._margin) / stream.time_base), stream=stream)
            self._decoded = self._container.decode(stream)
            latest.clear()
        while not (latest and latest[-1].time >= time) and (frame := next(self._decoded, None)) is not None:
            latest.append(frame)
        return min(latest, key=lambda frame: abs(frame.time - time), default=None)
