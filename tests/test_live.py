"""Live sources, against stream servers on loopback and a mock camera."""

import time
import traceback

import cv2
import numpy as np
import pytest
from stream_servers import PASSWORD, serve_stream, wait_until
from video_files import get_frame_index, write_video

from mmdet_ttaod.datasets.sources import SkippedFrame, UnlabelledSource, redact_url
from mmdet_ttaod.utils.errors import InputError

each_scheme = pytest.mark.parametrize('scheme', ['http', 'rtsp'])


@each_scheme
def test_slow_consumer_gets_newest_frame_and_drops_are_counted(scheme):
    with serve_stream(scheme) as server, UnlabelledSource(server.url) as source:
        frames, [reader] = source.iterate_frames(), source._inputs
        first = next(frames)
        received_count = reader._newest[0]
        wait_until(lambda: reader._newest[0] >= received_count + 10)
        second = next(frames)
        assert source.is_live and first.id == 1 and second.id >= 11 and second.time > first.time == 0
        assert source.dropped_count == second.id - 2
        assert (get_frame_index(second.image) - get_frame_index(first.image)) % 64 == (second.id - 1) % 64


@each_scheme
def test_broken_connection_is_reopened(scheme):
    with serve_stream(scheme) as server, UnlabelledSource(server.url, stride=3) as source:
        frames = source.iterate_frames()
        ids = [next(frames).id]
        server.disconnect.set()
        wait_until(lambda: ids.append(next(frames).id) or source.reconnect_count)
        ids.append(next(frames).id)
        assert source.reconnect_count == 1 and min(np.diff(ids)) >= 3


@each_scheme
def test_end_of_stream_and_errors_hold_no_credentials(scheme, capfd):
    with serve_stream(scheme) as server, UnlabelledSource(server.url, reconnect_timeout=0) as source:
        server.is_stopped.set()
        *_, end = items = list(source.iterate_frames())
        assert isinstance(end, SkippedFrame) and end.count == 0 and '127.0.0.1' in end.message
        url = server.url.replace('viewer', 'nobody')
        with pytest.raises(InputError, match='127.0.0.1.*401') as error:
            UnlabelledSource(url)
    assert error.value.__context__ is None
    texts = [*traceback.format_exception(error.value), *capfd.readouterr(), repr(items), *source.description]
    assert PASSWORD not in ''.join(texts)


def test_video_file_over_http_drops_no_frames(tmp_path):
    content = write_video(tmp_path / 'a.mkv', range(0, 1000, 100)).read_bytes()
    with serve_stream('http', content) as server, UnlabelledSource(server.url) as source:
        assert not source.is_live and [get_frame_index(frame.image) for frame in source.iterate_frames()] == [
            *range(10)
        ]


@pytest.mark.parametrize(
    ('url', 'expected'),
    [
        ('rtsp://admin:se@c/r#et@camera:554/h264', 'rtsp://camera:554/h264'),
        ('http://camera/video.cgi?user=admin&pwd=secret', 'http://camera/video.cgi'),
        ('rtsp://camera/user=admin_password=secret_channel=1.sdp', 'rtsp://camera/'),
        ('http://camera/video?pwd=sec@ret', 'http://***'),
        ('rtsps://recorder:7441/aB3dE5gH7jK9mN1p?enableSrtp', 'rtsps://recorder:7441/***818d34'),
        ('https://video-server-number-1/aB3dE5gH7jK9mN1p/a.m3u8', 'https://video-server-number-1/***818d34/a.m3u8'),
        ('http://server/recording_2024_01_01.mp4', 'http://server/recording_2024_01_01.mp4'),
        ('photos/a@2x.jpg', 'photos/a@2x.jpg'),
    ],
)
def test_redact_url(url, expected):
    assert redact_url(url) == expected


def test_camera_index(monkeypatch, tmp_path):
    class MockCapture:
        def __init__(self, index):
            self.isOpened, self.release = lambda: index == 1, lambda: None

        def read(self):
            time.sleep(0.005)
            return True, np.full((4, 4, 3), (255, 0, 0), np.uint8)

    monkeypatch.setattr(cv2, 'VideoCapture', MockCapture)
    with UnlabelledSource('1') as source:
        frame = next(source.iterate_frames())
        resumed = next(source.iterate_frames(frame.position))
    assert frame.image[0, 0].tolist() == [0, 0, 255] and (frame.id, resumed.id) == (1, 2) and resumed.time > frame.time
    with pytest.raises(InputError, match='Cannot open camera 0'):
        UnlabelledSource(0)
    with pytest.raises(InputError, match='must be the only source'):
        UnlabelledSource([1, tmp_path])
