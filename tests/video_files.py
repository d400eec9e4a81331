"""Writes small videos whose frames show their index."""

from fractions import Fraction

import av
import numpy as np


def make_frame(index):
    """Return a (48, 64, 3) image whose left half shows `index` modulo 64 as six stripes, beside noise."""
    image = np.random.default_rng(index).integers(256, size=(48, 64, 1), dtype=np.uint8).repeat(3, 2)
    image[:, :32] = (index >> np.arange(48) // 8 & 1)[:, None, None] * 255
    return image


def get_frame_index(image):
    return sum(int(image[4 + 8 * bit, 8, 1] > 127) << bit for bit in range(6))


def write_video(path, milliseconds, codec='libx264', pixel_aspect_ratio=None, **container_options):
    """Write one frame at each time of `milliseconds`, in a stream that declares 10 frames a second."""
    with av.open(str(path), 'w', container_options=container_options) as container:
        stream = container.add_stream(codec, 10)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.gop_size = 64, 48, 6
        if path.suffix in ('.mp4', '.mkv', '.webm'):
            encoder.time_base = Fraction(1, 1000)
        if pixel_aspect_ratio:
            encoder.sample_aspect_ratio = pixel_aspect_ratio
        for index, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(make_frame(index), format='rgb24')
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return (frame index, time in milliseconds) for each frame, decoded by PyAV alone."""
    with av.open(str(path)) as container:
        frames = container.decode(video=0)
        return [(get_frame_index(frame.to_ndarray(format='rgb24')), round(frame.time * 1000)) for frame in frames]
