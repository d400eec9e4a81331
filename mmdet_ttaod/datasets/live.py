"""Cameras and network streams: the newest frame, reconnection, and URLs without credentials."""

import math
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from hashlib import sha256
from typing import Any

import av
import numpy as np

from ..utils.errors import InputError, require
from .images import read_image
from .video_reader import DEFAULT_FRAME_DURATION, VideoFrame, VideoGap, VideoReader, convert_frame, get_video_stream

RECONNECT_TIMEOUT = 30.0  # seconds without a frame, after which a live source counts as ended
_IO_TIMEOUT = 10.0  # seconds, for connecting and for each read
_RETRY_INTERVAL = 0.5  # seconds
_STREAM_OPTIONS = dict(rtsp_flags='prefer_tcp', analyzeduration='1000000')
_STREAM_KEY = re.compile(r'(?<=/)[\w-]{16,}(?=/|$)')  # a long path segment without a file extension

# One connection: for each frame, the function that converts it to RGB. It raises InputError if it breaks.
Connection = Generator[Callable[[], np.ndarray], None, None]


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r'[A-Za-z][A-Za-z0-9+.-]+://', source))


def redact_url(source: str) -> str:
    """Return a URL without its user, password, query, `key=value` path parameters and stream keys.

    A stream key is replaced by a short digest, so that `--resume` still tells two sources apart. Text that is not a
    URL is unchanged.
    """
    if not is_url(source):
        return source
    scheme, _, remainder = source.partition('://')
    user_info, _, location = remainder.rpartition('@')  # A password may hold unescaped '/', '?' or '@'.
    if re.search('[?=]', user_info) and '/' in user_info:  # The '@' may be inside a parameter's value.
        return f'{scheme}://***'
    location = re.sub(r'([?#;]|(?<=/)[^/?#;]*=).*', '', location, flags=re.DOTALL)
    return f'{scheme}://' + _STREAM_KEY.sub(lambda key: f'***{sha256(key[0].encode()).hexdigest()[:6]}', location)


def open_url(url: str, reconnect_timeout: float = RECONNECT_TIMEOUT) -> 'VideoReader | LiveReader':
    """Return a `VideoReader` for a video file on a web server, and a `LiveReader` for any other stream."""
    container = _open_stream(url)
    has_length = container.duration or ((container.size or 0) > 0 and container.format.name not in ('hls', 'mpjpeg'))
    if has_length and url.lower().startswith(('http', 'file')):
        container.close()
        return VideoReader(redact_url(url), partial(_open_stream, url))
    connect = partial(_read_stream, url)
    return LiveReader(redact_url(url), connect, connect(container), reconnect_timeout)


def open_camera(index: int, reconnect_timeout: float = RECONNECT_TIMEOUT) -> 'LiveReader':
    connect = partial(_read_camera, index)
    return LiveReader(f'camera {index}', connect, connect(), reconnect_timeout)


def _open_stream(url: str) -> Any:
    try:
        return av.open(url, options=_STREAM_OPTIONS, timeout=_IO_TIMEOUT)
    except av.FFmpegError as error:
        cause = 'no answer' if isinstance(error, av.ExitError) else str(error.strerror)
    # Raised outside the handler, because PyAV's exception holds the whole URL.
    raise InputError(f'Cannot open the stream {redact_url(url)}: {cause}.')


def _read_stream(url: str, container: Any = None) -> Connection:
    try:
        with container or _open_stream(url) as container:
            stream = get_video_stream(container, redact_url(url))
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # The decoder recovers at the next keyframe.
                    continue
                for frame in frames:
                    yield partial(convert_frame, frame, stream.sample_aspect_ratio)
        cause = 'the server closed it'
    except av.FFmpegError as error:
        cause = 'no data arrived' if isinstance(error, av.ExitError) else str(error.strerror)
    raise InputError(f'The connection to {redact_url(url)} ended: {cause}.')


def _read_camera(index: int) -> Connection:
    import cv2

    capture = cv2.VideoCapture(index)
    try:
        require(capture.isOpened(), f'Cannot open camera {index}. Check that it is connected and not in use.')
        while True:
            is_read, pixels = capture.read()
            require(is_read, f'Camera {index} gives no frames.')
            yield partial(read_image, pixels[..., ::-1] if pixels.ndim == 3 else pixels)
    finally:
        capture.release()


class LiveReader:
    """Receives frames on a thread and keeps only the newest, so latency is bounded by one frame's processing.

    Args:
        name: The source's name in messages, without credentials.
        connect: Opens a new connection.
        connection: The first connection. The constructor raises `InputError` if it gives no frame.
        reconnect_timeout: Seconds of failed reconnection after which the source counts as ended.

    Attributes:
        dropped_count: Frames that a newer one replaced before they were requested.
        reconnect_count: Broken connections that were reopened.
    """

    frame_count = None

    def __init__(
        self, name: str, connect: Callable[[], Connection], connection: Connection, reconnect_timeout: float
    ) -> None:
        self.name, self.dropped_count, self.reconnect_count = name, 0, 0
        self._connect, self._reconnect_timeout = connect, reconnect_timeout
        self._condition, self._stop = threading.Condition(), threading.Event()
        # (frame number, arrival time, seconds since the previous frame, converter) of the frame to deliver next
        self._newest: Any = (0, time.monotonic(), DEFAULT_FRAME_DURATION, next(connection))
        self._end_error: BaseException | None = None
        self._thread = threading.Thread(target=self._receive_frames, args=(connection,), daemon=True)
        self._thread.start()

    def iterate_frames(self, after: dict[str, Any] | None = None, stride: int = 1) -> Iterator[VideoFrame | VideoGap]:
        """Yield the newest frame on each request, at least `stride` frames after the previous one.

        Indices and times count from the first request, or continue from the position `after`. Times are those
        of arrival. If the source ends, the last item is a gap that gives the cause.
        """
        position = after or dict(frame_index=-1, end_time=0.0)
        previous_number, index_offset, time_offset = -math.inf, 0, 0.0
        while not self._stop.is_set():
            with self._condition:
                number, arrival_time, duration, get_image = self._newest
                if number < previous_number + stride:
                    if self._end_error:
                        break
                    self._condition.wait(0.1)  # The timeout lets Ctrl-C through on every platform.
                    continue
            if previous_number < 0:
                index_offset, time_offset = position['frame_index'] + 1 - number, position['end_time'] - arrival_time
            else:
                self.dropped_count += (number - previous_number) // stride - 1
            previous_number, frame_time = number, round(arrival_time + time_offset, 6)
            position = dict(frame_index=number + index_offset, end_time=frame_time + duration)
            yield VideoFrame(number + index_offset, frame_time, round(duration, 6), get_image, position)
        if isinstance(self._end_error, InputError):
            message = f'{self.name} gave no frame for {self._reconnect_timeout:g} s. {self._end_error}'
            yield VideoGap(position['frame_index'], 0, message, position)
        elif self._end_error:
            raise self._end_error

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=1)  # A thread that is blocked on the network ends within _IO_TIMEOUT.

    def _receive_frames(self, connection: Connection) -> None:
        is_reconnecting = False
        while not self._stop.is_set():
            try:
                with closing(connection):
                    for get_image in connection:
                        self.reconnect_count += is_reconnecting
                        self._publish_frame(get_image, is_reconnecting)
                        is_reconnecting = False
                        if self._stop.is_set():
                            return
            except Exception as error:
                if not isinstance(error, InputError) or time.monotonic() - self._newest[1] > self._reconnect_timeout:
                    self._end_error = error
                    return
            self._stop.wait(_RETRY_INTERVAL)
            connection, is_reconnecting = self._connect(), True

    def _publish_frame(self, get_image: Callable[[], np.ndarray], is_reconnected: bool) -> None:
        with self._condition:
            number, previous_time, duration, _ = self._newest
            now = time.monotonic()
            self._newest = (number + 1, now, duration if is_reconnected else now - previous_time, get_image)
            self._condition.notify()
