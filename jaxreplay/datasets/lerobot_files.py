"""LeRobot's datasets, v2.x and v3: metadata in JSON or Parquet, rows in Parquet, and cameras in either that or MP4."""

import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.base.paths import PathLike, absolute
from jaxreplay.base.step import Transition
from jaxreplay.base.types import HostArray
from jaxreplay.datasets.declared_arrays import reading
from jaxreplay.datasets.episode_sources import (
    choose_episodes,
    choose_keys,
    one_episode,
    split_off_successors,
    stack_and_repeat_last,
)
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.parquet_rows import EpisodeRows, as_array
from jaxreplay.datasets.videos import Video

_REWARD, _DONE = "next.reward", "next.done"
_KINDS = ("video", "image", "bool", "int", "uint", "float")  # the others are text
_DEPTH_CODES = 4095


@dataclasses.dataclass(frozen=True)
class _Episode:
    length: int
    rows: Path
    videos: dict[str, tuple[Path, float, float]]  # for each camera its file, and the seconds from and to


class LeRobotFolder:
    has_successors = False

    def __init__(self, path: PathLike, keys: Sequence[str] | None, episodes: Iterable[int] | None) -> None:
        self.path = absolute(path, "Download the dataset first: nothing is fetched here.")
        with reading(str(file := _existing(self.path / "meta/info.json"))):
            info = json.loads(file.read_bytes())
            version, self._fps, total = str(info["codebase_version"]), float(info["fps"]), info["total_episodes"]
            self._features = {name: it for name, it in info["features"].items() if it["dtype"].startswith(_KINDS)}
        if not version.startswith(("v2.", "v3.")):
            raise ValueError(f"{file}: expected a dataset of v2.x or v3, got {version}. LeRobot's scripts convert it.")
        usual = [name for name in self._features if name.startswith("observation")]
        self._keys = choose_keys(self.path, keys, usual, self._features)
        self._actions = _action_names(file, self._features)
        self._videos = [key for key in self._keys if self._features[key]["dtype"] == "video"]
        self._episodes = (_episodes_v2 if version.startswith("v2.") else _episodes_v3)(self.path, info, self._videos)
        if episodes is None and len(self._episodes) < total:
            raise ValueError(
                f"{file} declares {total} episodes, and {self.path / 'meta/episodes'}* lists {len(self._episodes)}. A "
                "part of that list is missing. Download it again, or name the episodes that are there in episodes=."
            )
        self.numbers = choose_episodes(self.path, episodes, {n: it.length for n, it in self._episodes.items()})
        self.lengths = [self._episodes[number].length for number in self.numbers]
        for episode in map(self._episodes.__getitem__, self.numbers):  # now, rather than after an hour of decoding
            for file in (episode.rows, *(video[0] for video in episode.videos.values())):
                _existing(file)

    def read(self, numbers: Iterable[int]) -> Generator[Transition, None, None]:
        with contextlib.closing(_OpenFiles()) as files:
            for number in numbers:
                yield self._read(number, files)

    def _read(self, number: int, files: "_OpenFiles") -> Transition:
        episode, observations = self._episodes[number], {}
        images = [key for key in self._keys if self._features[key]["dtype"] == "image"]
        names = {*self._keys, *self._actions, *({_REWARD, _DONE} & self._features.keys())} - {*images, *self._videos}
        names |= {"timestamp"} if self._videos else set()
        with reading(where := f"{episode.rows}, episode {number}"):
            rows = files.get(None, EpisodeRows, episode.rows, sorted({*names, *images}), 16 if images else 1024)
            table = rows.read(number, episode.length)
            columns = {name: as_array(name, table[name].combine_chunks()) for name in names}
            for key in images:
                observations[key] = stack_and_repeat_last((self._image(key, it) for it in table[key]), episode.length)
        for key, (file, start, end) in episode.videos.items():
            is_depth, settings = _depth(self._features[key])
            with reading(f"{file}, episode {number}"):
                video = files.get(key, Video, file, self._fps, "gray12le" if is_depth else "rgb24")
                frames = video.frames(start + columns["timestamp"].ravel().astype(float), end)
                frames = (_millimetres(codes, settings) for codes in frames) if is_depth else frames
                observations[key] = stack_and_repeat_last(frames, episode.length)
        observations |= {key: np.concatenate([columns[key], columns[key][-1:]]) for key in names & {*self._keys}}
        obs, next_obs = split_off_successors(observations)
        action = columns[self._actions[0]] if "." not in self._actions[0] else {n: columns[n] for n in self._actions}
        return one_episode(where, obs, action, columns.get(_REWARD), next_obs, columns.get(_DONE))

    def _image(self, key: str, cell: Any) -> HostArray:
        stored, (is_depth, settings) = cell.as_py(), _depth(self._features[key])
        file = io.BytesIO(stored["bytes"]) if stored["bytes"] else self.path / stored["path"]
        with require("PIL.Image", extra="lerobot").open(file, formats=["PNG", "JPEG", "TIFF", "WEBP"]) as image:
            pixels = np.atleast_3d(image)
        return pixels.astype(np.float32) * (1000 if settings.get("depth_unit") == "m" else 1) if is_depth else pixels


class _OpenFiles:
    """For the rows and for each camera, the one file that was read last."""

    def __init__(self) -> None:
        self._open: dict[str | None, tuple[Path, Any]] = {}

    def get(self, role: str | None, opener: Callable[..., Any], path: Path, *options: Any) -> Any:
        if role in self._open and self._open[role][0] != path:
            self._open.pop(role)[1].close()
        if role not in self._open:
            self._open[role] = path, opener(path, *options)
        return self._open[role][1]

    def close(self) -> None:
        for _, file in self._open.values():
            file.close()


def _episodes_v2(root: Path, info: dict[str, Any], videos: list[str]) -> dict[int, _Episode]:
    episodes = {}
    with reading(str(file := _existing(root / "meta/episodes.jsonl"))):
        for row in map(json.loads, filter(bytes.strip, file.read_bytes().splitlines())):
            number = row["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
            clips = {key: (root / info["video_path"].format(video_key=key, **place), 0.0, math.inf) for key in videos}
            episodes[number] = _Episode(row["length"], root / info["data_path"].format(**place), clips)
    return dict(sorted(episodes.items()))


def _episodes_v3(root: Path, info: dict[str, Any], videos: list[str]) -> dict[int, _Episode]:
    def located(template: str, row: dict[str, Any], part: str, **more: str) -> Path:
        place = {name: int(row[f"{part}/{name}"]) for name in ("chunk_index", "file_index")}
        return root / str(info[template]).format(**place, **more)

    def clip(row: dict[str, Any], key: str) -> tuple[Path, float, float]:
        file = located("video_path", row, part := f"videos/{key}", video_key=key)
        return file, float(row[f"{part}/from_timestamp"]), float(row[f"{part}/to_timestamp"])

    episodes, parquet = {}, require("pyarrow.parquet", extra="lerobot")
    first = root / "meta/episodes/chunk-000/file-000.parquet"
    for file in sorted(root.glob("meta/episodes/*/*.parquet")) or [_existing(first)]:
        with reading(str(file)), parquet.ParquetFile(file) as table:
            for row in table.read([n for n in table.schema_arrow.names if not n.startswith("stats/")]).to_pylist():
                clips = {key: clip(row, key) for key in videos}
                episodes[row["episode_index"]] = _Episode(row["length"], located("data_path", row, "data"), clips)
    return dict(sorted(episodes.items()))


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise FileNotFoundError(
            f"{file} is missing. Give the folder of a LeRobot dataset that is downloaded whole, or choose what is "
            "there with keys and episodes: nothing is fetched here."
        )
    return file


def _action_names(file: Path, features: dict[str, Any]) -> list[str]:
    """The one column of the actions, or else the columns of their parts, such as `action.gripper`."""
    whole = sorted(features.keys() & {"action", "actions"})[:1]
    if not (names := whole or [name for name in features if name.startswith(("action.", "actions."))]):
        raise ValueError(f"{file}: expected a feature named action, got only {sorted(features)}.")
    return names


def _depth(feature: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether a camera gives depths, and its settings. Each has had two places."""
    settings = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(settings.get("is_depth_map") or settings.get("video.is_depth_map")), settings


def _millimetres(codes: HostArray, settings: dict[str, Any]) -> HostArray:
    """A depth video's 12-bit codes lie evenly between two depths in metres, or between their shifted logarithms."""
    low, high, shift = (settings[f"video.{name}"] for name in ("depth_min", "depth_max", "shift"))
    share = np.atleast_3d(codes) / _DEPTH_CODES
    if settings["video.use_log"]:
        metres = (low + shift) * ((high + shift) / (low + shift)) ** share - shift
    else:
        metres = low + (high - low) * share
    depths: HostArray = np.rint(1000 * metres).astype(np.float32)
    return depths
