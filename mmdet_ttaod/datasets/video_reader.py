"""Decodes video files through PyAV and animated images through Pillow, with each frame's index and time."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from ..utils.errors import InputError, require
from .images import check_image_size, open_image, read_image

DEFAULT_FRAME_DURATION = 0.04  # seconds, where a source states none
# FFmpeg opens these as video, but they are text, or playlists of other files.
_NON_VIDEO_FORMATS = frozenset({'tty', 'bin', 'adf', 'idf', 'xbin', 'concat', 'hls', 'dash', 'sdp', 'image2'})
_INDEXED_FORMATS = ('mov', 'matroska')  # Seeking is exact in these.
_MAX_REORDER_DEPTH = 16  # H.264's limit on the frames that a decoder holds back
_MAX_MATROSKA_HEADER_BYTES = 100  # between two packets, unless the demuxer skipped damaged data


class VideoFrame(NamedTuple):
    frame_index: int  # from 0, counting lost frames
    time: float  # seconds from the start
    duration: float  # seconds
    get_image: Callable[[], np.ndarray]  # converts to (H, W, 3) uint8 RGB
    position: dict[str, Any]  # JSON values, for `iterate_frames(after=...)`


class VideoGap(NamedTuple):
    frame_index: int  # of the last frame that is lost
    frame_count: int
    message: str
    position: dict[str, Any]


def convert_frame(frame: Any, pixel_aspect_ratio: Any = None) -> np.ndarray:
    """Return a PyAV frame as an upright (H, W, 3) uint8 RGB array with square pixels."""
    ratio = float(pixel_aspect_ratio or 1)
    width, height = round(frame.width * max(ratio, 1)), round(frame.height / min(ratio, 1))
    check_image_size('A video frame', width, height)
    is_16_bit_gray = frame.format.name.startswith('gray16')  # as thermal cameras record
    pixels = frame.to_ndarray(format='gray16le' if is_16_bit_gray else 'rgb24', width=width, height=height)
    return read_image(np.rot90(pixels, round(frame.rotation / 90)))


def get_video_stream(container: Any, name: object) -> Any:
    """Return the first video stream that is not a cover picture."""
    streams = [
        stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic
    ]
    require(streams and streams[0].codec_context, f'{name} has no video stream that PyAV decodes.')
    return streams[0]


def open_video_file(path: Path) -> Any:
    """Open a local file with PyAV. Whatever it refers to must be local too."""
    try:
        return av.open(f'file:{path}', options=dict(protocol_whitelist='file'))
    except av.FFmpegError as error:
        raise InputError(f'Cannot read {path} as an image or a video: {error.strerror}.') from error


@dataclass
class _Timeline:
    """The state that assigns indices and times to decoded frames. It is the position of the last one."""

    frame_index: int = -1
    pts: int | None = None
    time: float | None = None
    origin: float | None = None  # the timestamp, in seconds, of time 0
    intervals: list[float] = field(default_factory=list)  # between the last few frames

    def get_period(self, default: float) -> float:
        return statistics.median(self.intervals) if self.intervals else default


class VideoReader:
    """A video of finite length.

    Args:
        name: The video's name in messages.
        open_container: Opens it with PyAV, or raises `InputError`.
    """

    def __init__(self, name: object, open_container: Callable[[], Any]) -> None:
        self.name, self._open_container = name, open_container
        with open_container() as container:
            self.frame_count: int | None = get_video_stream(container, name).frames or None

    @classmethod
    def from_file(cls, path: Path) -> 'VideoReader':
        """Raise `InputError` unless PyAV identifies the file's content as video."""
        with open_video_file(path) as container:
            is_video = container.format.name not in _NON_VIDEO_FORMATS
            is_video &= 'mif1' not in container.metadata.get('compatible_brands', '')  # the tiles of a HEIC photo
            if is_video and container.format.name.endswith('_pipe'):  # one image, or a stream of concatenated ones
                is_video = (
                    len([packet for packet, _ in zip(container.demux(), range(3), strict=False) if packet.size]) > 1
                )
        require(is_video, f'Cannot read {path}: it is neither an image that Pillow decodes nor a video.')
        return cls(path, partial(open_video_file, path))

    def iterate_frames(self, after: dict[str, Any] | None = None) -> Iterator[VideoFrame | VideoGap]:
        """Yield the frames and gaps that follow the position `after`, or all of them."""
        with self._open_container() as container:
            stream = get_video_stream(container, self.name)
            timeline = _Timeline(**after['timeline']) if after else _Timeline()
            if timeline.pts is not None and container.format.name.startswith(_INDEXED_FORMATS):
                decoder = _Decoder(container, stream)
                if decoder.seek_past(timeline.pts):
                    yield from self._skip_through(self._assign_times(decoder, timeline), after)
                    return
            elif not after:
                yield from self._assign_times(_Decoder(container, stream), timeline)
                return
        with self._open_container() as container:
            decoder = _Decoder(container, get_video_stream(container, self.name))
            yield from self._skip_through(self._assign_times(decoder, _Timeline()), after)

    @staticmethod
    def _skip_through(items: Iterator[VideoFrame | VideoGap], after: Any) -> Iterator[VideoFrame | VideoGap]:
        return (item for item in items if item.frame_index > after['frame_index'])

    def _assign_times(self, decoder: '_Decoder', timeline: _Timeline) -> Iterator[VideoFrame | VideoGap]:
        stream = decoder.stream
        time_base, declared_duration = float(stream.time_base), decoder.get_declared_duration()
        duration = 1 / float(stream.guessed_rate) if stream.guessed_rate else DEFAULT_FRAME_DURATION
        for frame in decoder.frames:
            period = timeline.get_period(duration)
            expected_time = 0.0 if timeline.time is None else timeline.time + period
            if frame.pts is None:
                lost_count = decoder.error_count
                time = expected_time + lost_count * period
            else:
                timestamp = frame.pts * time_base
                if timeline.origin is None and decoder.is_near_damage and stream.start_time is not None:
                    timeline.origin = stream.start_time * time_base  # The first frames may be lost.
                if timeline.origin is None or timestamp - timeline.origin < expected_time - period - 1:
                    timeline.origin = timestamp - expected_time  # The clock restarts, as in joined recordings.
                time = timestamp - timeline.origin
                time = expected_time if time <= (-1e-9 if timeline.time is None else timeline.time) else time
                # Timestamps also jump in a video of variable frame rate, so a jump alone is no gap.
                lost_count = round((time - expected_time) / period) if decoder.is_near_damage else 0
            if lost_count > 0:
                yield self._make_gap(timeline, lost_count, expected_time, time)
            elif timeline.time is not None:
                timeline.intervals = [*timeline.intervals[-4:], time - timeline.time]
            timeline.frame_index += max(lost_count, 0) + 1
            timeline.pts, timeline.time = frame.pts, time
            duration = frame.duration * time_base if frame.duration > 0 else timeline.get_period(duration)
            if declared_duration and time < declared_duration:
                duration = min(duration, declared_duration - time)
            position = dict(frame_index=timeline.frame_index, timeline=asdict(timeline))
            get_image = partial(convert_frame, frame, stream.sample_aspect_ratio)
            yield VideoFrame(timeline.frame_index, round(time, 6), round(duration, 6), get_image, position)
        period = timeline.get_period(duration)
        end_time = 0.0 if timeline.time is None else timeline.time + max(duration, period)
        missing_count = round((declared_duration - end_time) / period) if decoder.may_be_truncated() else 0
        if (lost_count := max(decoder.error_count, missing_count if missing_count > 1 else 0)) > 0:
            yield self._make_gap(timeline, lost_count, end_time, end_time + lost_count * period)

    def _make_gap(self, timeline: _Timeline, frame_count: int, start_time: float, end_time: float) -> VideoGap:
        last_index = timeline.frame_index + frame_count
        message = (
            f'Cannot decode {frame_count} frames of {self.name}: '
            f'frames {timeline.frame_index + 2} to {last_index + 1}, '
            f'from {start_time:.2f} s to {end_time:.2f} s, are damaged or missing.'
        )
        return VideoGap(last_index, frame_count, message, dict(frame_index=last_index, timeline=asdict(timeline)))


class _Decoder:
    """Decodes one stream, and records the evidence of damage.

    Attributes:
        frames: The decoded frames, in display order.
        error_count: The number of packets that failed to decode since the previous frame.
    """

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream = container, stream
        self.error_count = self._packet_count = self._damage_countdown = 0
        self._pending_pts: list[int] = []  # of the packets that have given no frame yet
        self.frames = self._decode_frames()

    @property
    def is_near_damage(self) -> bool:
        return self._damage_countdown > 0

    def get_declared_duration(self) -> float:
        """Return the stream's length in seconds according to the header, or 0."""
        stream = self.stream
        if stream.duration:
            return float(stream.duration * stream.time_base)
        is_only_stream = len(self.container.streams) == 1
        hours, minutes, seconds = (stream.metadata.get('DURATION', '').split(':') + ['', '', ''])[:3]  # Matroska's tag
        if hours.isdigit() and minutes.isdigit() and seconds.replace('.', '', 1).isdigit():
            end_time = int(hours) * 3600 + int(minutes) * 60 + float(seconds)
        else:
            end_time = (self.container.duration or 0) / av.time_base if is_only_stream else 0
        return max(end_time - float((stream.start_time or 0) * stream.time_base), 0)

    def may_be_truncated(self) -> bool:
        return self.is_near_damage or self._packet_count != self.stream.frames

    def seek_past(self, pts: int) -> bool:
        """Discard the frames up to the one with timestamp `pts`. Return whether that one was found."""
        try:
            self.container.seek(pts, stream=self.stream)
        except av.FFmpegError:
            return False
        frame = next((frame for frame in self.frames if frame.pts is None or frame.pts >= pts), None)
        return frame is not None and frame.pts == pts

    def _decode_frames(self) -> Iterator[Any]:
        for packet in self._demux_packets():
            try:
                frames = self.stream.codec_context.decode(packet)
            except av.EOFError:
                continue
            except av.FFmpegError:
                self.error_count += 1
                self._damage_countdown = _MAX_REORDER_DEPTH
                continue
            for frame in frames:
                has_lost_packet = frame.pts is not None and any(pts < frame.pts for pts in self._pending_pts)
                if frame.is_corrupt or has_lost_packet:
                    self._damage_countdown = _MAX_REORDER_DEPTH
                self._pending_pts = [pts for pts in self._pending_pts if frame.pts is not None and pts > frame.pts]
                yield frame
                self.error_count, self._damage_countdown = 0, self._damage_countdown - 1

    def _demux_packets(self) -> Iterator[Any]:
        """Yield the stream's packets, and then None, which flushes the decoder."""
        is_matroska, end_offset = self.container.format.name.startswith('matroska'), None
        try:
            for packet in self.container.demux():
                if is_matroska and packet.pos is not None:
                    if end_offset is not None and packet.pos - end_offset > _MAX_MATROSKA_HEADER_BYTES:
                        self._damage_countdown = _MAX_REORDER_DEPTH
                    end_offset = packet.pos + packet.size
                if packet.stream.index == self.stream.index and packet.size:
                    self._packet_count += 1
                    if packet.is_corrupt:
                        self._damage_countdown = _MAX_REORDER_DEPTH
                    if packet.pts is not None and not packet.is_discard:
                        self._pending_pts.append(packet.pts)
                    yield packet
        except (av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears in damaged data.
            self.error_count += 1
        yield None


class AnimationReader:
    """An animated GIF, PNG, WebP or AVIF file, or a TIFF stack, with the interface of `VideoReader`."""

    def __init__(self, path: Path, frame_count: int) -> None:
        self.name, self.frame_count = path, frame_count

    @classmethod
    def from_file(cls, path: Path) -> 'AnimationReader | None':
        """Return None for a still image, and for a file that Pillow cannot open."""
        try:
            with open_image(path) as image:
                # The other frames of these formats are previews or layers.
                if image.format in ('MPO', 'PSD') or not getattr(image, 'is_animated', False):
                    return None
                size, frame_count = image.size, image.n_frames  # type: ignore[attr-defined]
                if image.format == 'TIFF':
                    image.seek(1)
                return cls(path, frame_count) if image.size == size else None  # Smaller TIFF pages are previews.
        except InputError:
            return None

    def iterate_frames(self, after: dict[str, Any] | None = None) -> Iterator[VideoFrame | VideoGap]:
        """Yield the frames that follow the position `after`, or all of them."""
        frame_index, time = (after['frame_index'] + 1, after['end_time']) if after else (0, 0.0)
        try:
            with open_image(self.name) as image:
                while frame_index < self.frame_count:
                    image.seek(frame_index)
                    pixels = read_image(image)
                    duration = image.info.get('duration', 0) / 1000 or DEFAULT_FRAME_DURATION
                    position = dict(frame_index=frame_index, end_time=time + duration)
                    yield VideoFrame(frame_index, round(time, 6), duration, partial(np.asarray, pixels), position)
                    frame_index, time = frame_index + 1, time + duration
        except InputError as error:
            position = dict(frame_index=self.frame_count - 1, end_time=time)
            yield VideoGap(self.frame_count - 1, self.frame_count - frame_index, str(error), position)
