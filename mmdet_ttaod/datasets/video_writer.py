"""Writes H.264 video with a timestamp for each frame."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import av.bitstream
import numpy as np

from .video_reader import DEFAULT_FRAME_DURATION

_TIME_BASE = Fraction(1, 90_000)
_KEYFRAME_INTERVAL = 50  # frames
# One MP4 fragment for each frame, written when the next frame arrives, so that a killed process leaves a playable file.
_CONTAINER_OPTIONS = dict(movflags='frag_every_frame+empty_moov+default_base_moof', flush_packets='1')
# Without lookahead or B-frames, each frame gives its packet at once, and any prefix of the packets decodes.
_ENCODER_OPTIONS = dict(preset='veryfast', tune='zerolatency')


class VideoWriter:
    """Writes an MP4 file that plays up to the last frame but one at any moment.

    Args:
        path: The output file. It is created with the first frame, whose size all frames are scaled to.
        state: An earlier writer's `state_dict()`. The frames up to it are kept, and later ones discarded.
    """

    def __init__(self, path: Path, state: dict[str, Any] | None = None) -> None:
        self.path, self.frame_count = Path(path).absolute(), 0
        self._container: Any = None
        self._stream: Any = None
        self._last_packet: dict[str, Any] = {}
        self._size = (0, 0)
        if state and state['frame_count']:
            self._restore_frames(state)

    def write(self, image: np.ndarray, time: float, duration: float | None = None) -> None:
        """Add an (H, W, 3) uint8 RGB frame at `time` seconds. `duration` matters only for the last frame."""
        if self._container is None:
            self._open_container(*(side + side % 2 for side in image.shape[1::-1]))  # yuv420p needs even sides.
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format='rgb24')
        frame.pts, frame.time_base = max(round(time / _TIME_BASE), self._last_packet.get('pts', -1) + 1), _TIME_BASE
        for packet in self._stream.encode(frame):
            packet_duration = max(round((duration or DEFAULT_FRAME_DURATION) / _TIME_BASE), 1)
            self._mux_packet(bytes(packet), frame.pts, packet_duration, packet.is_keyframe)

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values for resuming. They include the last packet, which the muxer has not written yet."""
        last_packet = self._last_packet | dict(data=base64.b64encode(self._last_packet.get('data', b'')).decode())
        return dict(frame_count=self.frame_count, size=list(self._size), last_packet=last_packet)

    def close(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            container.close()

    def _open_container(self, width: int, height: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._size = (width, height)
        self._container = av.open(f'file:{self.path}', 'w', format='mp4', container_options=_CONTAINER_OPTIONS)
        self._stream = self._container.add_stream('libx264', options=_ENCODER_OPTIONS, time_base=_TIME_BASE)
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.gop_size, encoder.time_base = (
            width,
            height,
            _KEYFRAME_INTERVAL,
            _TIME_BASE,
        )

    def _mux_packet(self, data: bytes, pts: int, duration: int, is_keyframe: bool) -> None:
        packet = av.Packet(len(data))
        packet.update(data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, _TIME_BASE, is_keyframe
        packet.pts, packet.dts, packet.duration = pts, pts, duration
        self._container.mux(packet)
        self._last_packet = dict(data=data, pts=pts, duration=duration, is_keyframe=is_keyframe)
        self.frame_count += 1

    def _restore_frames(self, state: dict[str, Any]) -> None:
        """Copy the packets of the earlier file without re-encoding. The backup survives a kill during the copy."""
        backup = self.path.with_name(f'.{self.path.name}.backup')
        if self.path.exists() and not backup.exists():
            self.path.replace(backup)
        self._open_container(*state['size'])
        for packet in islice(_read_packets(backup), state['frame_count'] - 1):
            self._mux_packet(**packet)
        if self.frame_count == state['frame_count'] - 1:  # Otherwise its reference frames are gone.
            self._mux_packet(**state['last_packet'] | dict(data=base64.b64decode(state['last_packet']['data'])))
        backup.unlink(missing_ok=True)


def _read_packets(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `_mux_packet` for each packet that precedes any damage."""
    with suppress(av.FFmpegError, IndexError), av.open(f'file:{path}') as container:
        # MP4 prefixes each unit with its length, but the muxer takes the encoder's start codes.
        converter = av.bitstream.BitStreamFilterContext('h264_mp4toannexb', container.streams[0])
        for stored in container.demux():
            for packet in converter.filter(stored) if stored.size and not stored.is_corrupt else ():
                yield dict(data=bytes(packet), pts=packet.pts, duration=packet.duration, is_keyframe=packet.is_keyframe)
