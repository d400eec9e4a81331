"""Unlabelled input as one sequence of frames: images, videos, a live source, or any iterable."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..utils.errors import InputError, format_truncated_list, require
from .files import METADATA_SUFFIXES, ExcludedFile, get_unique_stems, remove_common_directory
from .images import has_image_suffix, is_image_file, read_image
from .live import RECONNECT_TIMEOUT, LiveReader, is_url, open_camera, open_url, redact_url
from .source_files import expand_source, find_generated_files
from .video_reader import AnimationReader, VideoGap, VideoReader

Reader = VideoReader | AnimationReader | LiveReader


@dataclass
class SourceFrame:
    """One image or video frame.

    Attributes:
        id: The position in the source, from 1. Frames that are lost, dropped or passed over by `stride` count.
        name: The image's path below the directory that all inputs share, or `frame_000001` for a video frame.
        stem: A relative path without a suffix, unique in the source, for output files.
        image: (H, W, 3) uint8 RGB, upright and with square pixels. None if decoding was left to the caller.
        position: JSON values, for `iterate_frames(after=...)`.
        path: The file of a still image.
        video_name: The name of the frame's video. This and the following fields are None for a still image.
        video_stem: Like `stem`, for the video.
        frame_index: The index in the video, from 0.
        time: Seconds from the start of the video.
        duration: Seconds for which the frame is shown.
    """

    id: int
    name: str
    stem: str
    image: np.ndarray | None
    position: dict[str, Any]
    path: Path | None = None
    video_name: str | None = None
    video_stem: str | None = None
    frame_index: int | None = None
    time: float | None = None
    duration: float | None = None


@dataclass
class SkippedFrame:
    """An image that cannot be read, or `count` consecutive video frames. `count` is 0 when a live source ends."""

    message: str
    count: int
    position: dict[str, Any]


class UnlabelledSource:
    """Checks its inputs on construction, and reads them on demand.

    Args:
        sources: A directory, glob, image, video, `.txt` list, camera index or URL, or a list of these.
            Any other iterable gives images (paths, PIL images or RGB arrays), and is read one item at a time.
        stride: Only every `stride`-th frame of each video, and every `stride`-th image, is read.
        exclude: Output directories to leave out of directory searches.
        reconnect_timeout: Seconds of failed reconnection after which a live source counts as ended.

    Attributes:
        description: The sources as text, without credentials.
        excluded: A line `path: reason` for each file or directory that is left out.
    """

    def __init__(
        self,
        sources: Any,
        stride: int = 1,
        exclude: Iterable[str | Path] = (),
        reconnect_timeout: float = RECONNECT_TIMEOUT,
    ) -> None:
        require(isinstance(stride, int) and stride >= 1, f'stride must be an integer >= 1; got {stride!r}.')
        self.stride, self.excluded = stride, list[str]()
        self._inputs: list[Path | Reader] = []
        self._iterable: Iterable[Any] | None = None
        is_array = isinstance(sources, np.ndarray) and sources.ndim < 4
        if is_array or isinstance(sources, str | int | os.PathLike | Image.Image):
            sources = [sources]
        if isinstance(sources, list | tuple) and all(isinstance(item, str | int | os.PathLike) for item in sources):
            self.description = [redact_url(str(source)) for source in sources]
            self._open_inputs(sources, {Path(path).resolve() for path in exclude}, reconnect_timeout)
        else:
            require(
                isinstance(sources, Iterable),
                f'sources must be a path, URL, camera index or iterable; got {sources!r}.',
            )
            self.description, self._iterable = [f'<{type(sources).__name__}>'], sources
        self._names = _name_inputs(self._inputs)
        self._stems = get_unique_stems(self._names)

    @property
    def is_live(self) -> bool:
        return any(isinstance(item, LiveReader) for item in self._inputs)

    @property
    def is_single_video(self) -> bool:
        return len(self._inputs) == 1 and not isinstance(self._inputs[0], Path)

    @property
    def frame_count(self) -> int | None:
        """The number of frames after `stride`, or None unless every input states its length."""
        counts = [item.frame_count for item in self._inputs if not isinstance(item, Path)]
        if self._iterable is not None or None in counts:
            return None
        return sum(len(range(0, count or 0, self.stride)) for count in (*counts, len(self._inputs) - len(counts)))

    @property
    def dropped_count(self) -> int:
        return sum(item.dropped_count for item in self._inputs if isinstance(item, LiveReader))

    @property
    def reconnect_count(self) -> int:
        return sum(item.reconnect_count for item in self._inputs if isinstance(item, LiveReader))

    @property
    def digest(self) -> str:
        """A hash of the inputs' names and file sizes, and of `stride`."""
        locations = map(_get_location, self._inputs)
        sizes = [item.stat().st_size if isinstance(item, Path) and item.exists() else str(item) for item in locations]
        return hashlib.sha256(repr((self._names, sizes, self.stride)).encode()).hexdigest()[:16]

    def iterate_frames(
        self, after: dict[str, Any] | None = None, decode_images: bool = True
    ) -> Iterator[SourceFrame | SkippedFrame]:
        """Yield the frames in order, with a `SkippedFrame` in place of whatever cannot be read.

        Args:
            after: The `position` of an item. Reading continues after it.
            decode_images: If false, the caller decodes each still image file from its `path`.
        """
        first_index, id_offset = (after['input_index'], after['id_offset']) if after else (0, 0)
        video_position = after and after.get('video')
        image_count = sum(isinstance(item, Path) for item in self._inputs[:first_index])
        if self._iterable is not None:
            image_count = first_index
        items = self._inputs if self._iterable is None else self._iterable
        for index, item in enumerate(islice(items, first_index, None), first_index):
            if isinstance(item, Reader):
                id_offset += yield from self._iterate_video(item, index, id_offset, video_position)
                video_position = None
                continue
            id_offset, image_count = id_offset + 1, image_count + 1
            if (image_count - 1) % self.stride == 0:
                yield self._read_still_image(item, index, id_offset, decode_images)

    def close(self) -> None:
        """Stop the reader of a live source."""
        for item in self._inputs:
            if isinstance(item, LiveReader):
                item.close()

    def __enter__(self) -> 'UnlabelledSource':
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_inputs(self, sources: Sequence[Any], exclude: set[Path], reconnect_timeout: float) -> None:
        excluded: list[ExcludedFile] = []
        try:
            for source in sources:
                if is_url(source):
                    self._inputs.append(open_url(source, reconnect_timeout))
                elif isinstance(source, int) or (str(source).isdecimal() and not os.path.exists(source)):
                    self._inputs.append(open_camera(int(source), reconnect_timeout))
                else:
                    self._inputs += _open_files(source, excluded, exclude, is_only_source=len(sources) == 1)
                require(
                    len(sources) == 1 or not (self._inputs and isinstance(self._inputs[-1], LiveReader)),
                    f'A live source must be the only source; got {format_truncated_list(self.description)}.',
                )
        except BaseException:
            self.close()
            raise
        self._inputs = _remove_repeats_and_outputs(self._inputs, excluded)
        self.excluded = list(map(str, excluded))
        require(self._inputs, _format_no_images(format_truncated_list(self.description), excluded))

    def _read_still_image(self, item: Any, index: int, image_id: int, decode: bool) -> SourceFrame | SkippedFrame:
        position = dict(input_index=index + 1, id_offset=image_id)
        path = Path(item) if isinstance(item, str | os.PathLike) else None
        name, stem = (f'frame_{image_id:06d}',) * 2
        if self._iterable is None:
            name, stem = self._names[index], self._stems[index]
        try:
            return SourceFrame(image_id, name, stem, read_image(item) if decode or not path else None, position, path)
        except InputError as error:
            if not path:  # An invalid array is the calling program's error, not a damaged file.
                raise
            return SkippedFrame(str(error), 1, position)

    def _iterate_video(self, reader: Reader, index: int, id_offset: int, after: Any) -> Any:
        """Yield the items of one video, and return its length in frames."""
        name, frame_count = self._names[index], after['frame_index'] + 1 if after else 0
        is_live = isinstance(reader, LiveReader)
        for item in (
            reader.iterate_frames(after, self.stride)
            if isinstance(reader, LiveReader)
            else reader.iterate_frames(after)
        ):
            frame_count = item.frame_index + 1
            position = dict(input_index=index, id_offset=id_offset, video=item.position)
            if isinstance(item, VideoGap):
                yield SkippedFrame(item.message, item.frame_count, position)
            elif is_live or item.frame_index % self.stride == 0:
                stem = ('' if self.is_single_video else f'{name}/') + f'frame_{frame_count:06d}'
                video_fields = (name, self._stems[index], item.frame_index, item.time, item.duration * self.stride)
                yield SourceFrame(id_offset + frame_count, stem, stem, item.get_image(), position, None, *video_fields)
        return frame_count


def find_image_files(sources: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return the image files of directories, globs, files and `.txt` lists, in order and without repeats."""
    files, excluded = list[Path](), list[ExcludedFile]()
    for source in sources:
        images = list(filter(is_image_file, expand_source(source, excluded, ())))
        require(images, f'There are no images at {source}.')
        files += images
    return _remove_repeats_and_outputs(files, excluded)


def _open_files(source: Any, excluded: list[ExcludedFile], exclude: set[Path], is_only_source: bool) -> list[Any]:
    """Return the path of each still image of `source`, and a reader for each video."""
    inputs, excluded_count = [], len(excluded)
    is_file = Path(source).expanduser().is_file()
    for path in expand_source(source, excluded, exclude):
        try:
            inputs.append(_open_file(path))
        except InputError as error:
            if is_file and is_only_source and path == Path(os.path.abspath(Path(source).expanduser())):
                raise
            excluded.append(ExcludedFile(path, 'not an image or a video' if path.exists() else str(error)))
    require(inputs or is_file, _format_no_images(source, excluded[excluded_count:]))
    return inputs


def _open_file(path: Path) -> Path | Reader:
    if not has_image_suffix(path):
        require(path.suffix.lower() not in METADATA_SUFFIXES, f'{path} is not an image or a video.')
        try:
            return VideoReader.from_file(path)
        except InputError:
            if not is_image_file(path):
                raise
    return AnimationReader.from_file(path) or path


def _format_no_images(source: object, excluded: Sequence[ExcludedFile]) -> str:
    details = f' Left out: {format_truncated_list(excluded)}.' if excluded else ''
    return f'There are no images or videos at {source}.{details}'


def _get_location(item: Path | Reader) -> Any:
    """Return the path of a file, or the name of a camera or URL."""
    return item if isinstance(item, Path) else item.name


def _remove_repeats_and_outputs(inputs: Sequence[Any], excluded: list[ExcludedFile]) -> list[Any]:
    locations = list(map(_get_location, inputs))
    generated = find_generated_files([location for location in locations if isinstance(location, Path)])
    kept: dict[Any, Any] = {}
    for index, (location, item) in enumerate(zip(locations, inputs, strict=True)):
        if location in generated or location in kept:
            excluded.append(ExcludedFile(location, 'named twice' if location in kept else 'output of an earlier run'))
        else:
            kept[location if isinstance(location, Path) else index] = item
    return list(kept.values())


def _name_inputs(inputs: Sequence[Path | Reader]) -> list[str]:
    """Return each file's path below the directory that all files share, and `stream_N` for the other inputs."""
    locations = list(map(_get_location, inputs))
    names = iter(remove_common_directory([path.parts[1:] for path in locations if isinstance(path, Path)]))
    return [next(names) if isinstance(path, Path) else f'stream_{number}' for number, path in enumerate(locations, 1)]
