"""Unlabelled sources: file discovery, video timing, gaps, resuming, and the video writer."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from annotation_files import write_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from video_files import get_frame_index, make_frame, read_video, write_video

from mmdet_ttaod.datasets.files import get_unique_stems
from mmdet_ttaod.datasets.sources import SkippedFrame, SourceFrame, UnlabelledSource, find_image_files
from mmdet_ttaod.datasets.video_writer import VideoWriter
from mmdet_ttaod.utils.errors import InputError

REGULAR_TIMES = range(0, 1000, 100)
VARIABLE_TIMES = [0, 100, 200, 300, 3000, 3033, 3100, 3400]


def read_items(sources, **options):
    return list(UnlabelledSource(sources, **options).iterate_frames())


def summarize_items(items):
    return [
        (item.id, item.name, item.time, item.image.tobytes()) if isinstance(item, SourceFrame) else item.message
        for item in items
    ]


def overwrite_packets(path, first_index, last_index, header_size=0):
    """Overwrite the bytes from one packet through another, and `header_size` bytes before them."""
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.pos + packet.size) for packet in container.demux() if packet.size]
    content, start, end = bytearray(path.read_bytes()), spans[first_index][0] - header_size, spans[last_index][1]
    content[start:end] = (b'\0' if header_size else b'\xff') * (end - start)
    path.write_bytes(content)
    return path


def test_directory_order_links_and_excluded_files(tmp_path):
    outputs = {
        'out/images.json': {},
        'out/predictions.json': '[]',
        'out/annotated/a.jpg': None,
        'out/export/x.jpg': None,
    }
    images = dict.fromkeys(['frame_10.jpg', 'frame_2.pcx', '.hidden.jpg', '../elsewhere/b.png'])
    root = write_tree(
        tmp_path / 'photos', outputs | images | {'notes.txt': 'x' * 999, 'x.bin': 'x' * 4000, 'z.jpg': '?'}
    )
    shutil.copy(root / 'frame_10.jpg', root / 'no_suffix')
    (root / 'linked').symlink_to(tmp_path / 'elsewhere')
    (root / 'loop').symlink_to(root)
    source = UnlabelledSource(root)
    *frames, skipped = source.iterate_frames()
    assert [frame.name for frame in frames] == ['frame_2.pcx', 'frame_10.jpg', 'linked/b.png', 'no_suffix']
    assert isinstance(skipped, SkippedFrame) and 'z.jpg' in skipped.message and source.frame_count == 5
    expected = {'.hidden.jpg', 'loop', 'annotated', 'export', 'images.json', 'predictions.json', 'notes.txt', 'x.bin'}
    assert {Path(line.split(': ')[0]).name for line in source.excluded} == expected
    assert find_image_files([f'{root}/[fo]*/**/*.jpg', root / 'frame_10.jpg']) == [root / 'frame_10.jpg']


def test_list_file_keeps_order_and_reports_missing_files(tmp_path):
    write_tree(tmp_path, {'x/b.jpg': None, 'a.jpg': None, 'list.txt': '"x\\b.jpg"\ngone.jpg\na.jpg\na.jpg'})
    first, missing, last = read_items(tmp_path / 'list.txt')
    assert (first.name, last.name, last.id) == ('x/b.jpg', 'a.jpg', 3) and 'gone.jpg' in missing.message


@pytest.mark.parametrize(('name', 'message'), [('a.mp4', 'Cannot read'), ('', 'no images or videos'), ('x', 'no such')])
def test_source_without_frames_raises(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        UnlabelledSource(write_tree(tmp_path, {'a.mp4': 'text'}) / name)


@given(st.lists(st.from_regex(r'[aA](\.jpg|\.png|_2){1,3}', fullmatch=True), unique=True))
def test_output_stems_are_unique(names):
    assert len({stem.casefold() for stem in get_unique_stems(names)}) == len(names)


def test_output_stems_keep_suffix_only_on_collision():
    assert get_unique_stems(['a.jpg', 'a.png', 'x/b.jpg']) == ['a.jpg', 'a.png', 'x/b']


@pytest.mark.parametrize('name', ['a.ts', 'a.h264', 'a.flv', 'a.avi', 'a.gif', 'a.png', 'a.webp'])
def test_containers_and_animations(tmp_path, name):
    if name in ('a.gif', 'a.png', 'a.webp'):
        first, *others = (Image.fromarray(make_frame(index)) for index in range(10))
        first.save(tmp_path / name, save_all=True, append_images=others, duration=100)
    else:
        write_video(tmp_path / name, REGULAR_TIMES)
    frames = read_items(tmp_path)
    assert [(get_frame_index(frame.image), round(frame.time * 1000)) for frame in frames] == [*enumerate(REGULAR_TIMES)]
    assert frames[9].name == 'frame_000010'


@pytest.mark.parametrize(('name', 'codec'), [('a.mp4', 'libx264'), ('a.mkv', 'libx264'), ('a.webm', 'libvpx')])
def test_variable_frame_times_are_preserved(tmp_path, name, codec):
    writer = VideoWriter(tmp_path / 'out.mp4')
    for frame in read_items(write_video(tmp_path / name, VARIABLE_TIMES, codec)):
        writer.write(frame.image, frame.time, frame.duration)
    writer.close()
    assert read_video(tmp_path / 'out.mp4') == list(enumerate(VARIABLE_TIMES))
    with av.open(str(tmp_path / 'out.mp4')) as output:
        assert output.duration == pytest.approx(3_500_000, abs=110_000)


@pytest.mark.parametrize(('ratio', 'expected'), [(Fraction(2), (48, 128, 3)), (Fraction(3, 4), (64, 64, 3))])
def test_pixels_become_square(tmp_path, ratio, expected):
    assert read_items(write_video(tmp_path / 'a.mp4', [0, 100], pixel_aspect_ratio=ratio))[0].image.shape == expected


@pytest.mark.parametrize(('name', 'header_size'), [('a.mkv', 4), ('a.mp4', 0), ('a.ts', 0)])
def test_gap_is_reported_and_later_frames_keep_id_and_time(tmp_path, name, header_size):
    options = dict(cluster_time_limit='500') if name == 'a.mkv' else {}
    path = write_video(tmp_path / name, range(0, 4800, 100), **options)
    items = read_items(overwrite_packets(path, 18, 23, header_size))
    frames = [item for item in items if isinstance(item, SourceFrame)]
    assert 30 <= len(frames) < 48 == len(frames) + sum(item.count for item in items if isinstance(item, SkippedFrame))
    assert [(frame.id, frame.time, get_frame_index(frame.image)) for frame in frames[-2:]] == [
        (47, 4.6, 46),
        (48, 4.7, 47),
    ]


@pytest.mark.parametrize(('name', 'options'), [('a.mkv', {}), ('a.mp4', dict(movflags='faststart'))])
def test_truncated_video_is_reported(tmp_path, name, options):
    path = write_video(tmp_path / name, range(0, 4800, 100), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    items = read_items(path)
    assert isinstance(items[-1], SkippedFrame) and sum(getattr(item, 'count', 1) for item in items) == 48


def test_truncated_animation_is_reported(tmp_path):
    first, *others = (Image.fromarray(make_frame(index)) for index in range(10))
    first.save(path := tmp_path / 'a.png', save_all=True, append_images=others)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *frames, gap = read_items(path)
    assert len(frames) >= 4 and gap.count == 10 - len(frames) and 'a.png' in gap.message


@pytest.mark.parametrize('stride', [1, 3])
def test_resume_from_every_position(tmp_path, stride):
    write_tree(tmp_path, {'a1.jpg': None, 'a2.jpg': '?', 'c.jpg': None, 'z.jpg': None})
    overwrite_packets(write_video(tmp_path / 'b.mp4', range(0, 1800, 100)), 6, 11)
    write_video(tmp_path / 'b.mkv', VARIABLE_TIMES)
    write_video(tmp_path / 'd.h264', REGULAR_TIMES[:4])
    Image.new('L', (8, 8)).save(tmp_path / 'e.gif', save_all=True, append_images=[Image.new('L', (8, 8), 99)])
    source = UnlabelledSource(tmp_path, stride)
    items = list(source.iterate_frames())
    frames = [item for item in items if isinstance(item, SourceFrame)]
    assert frames[-1].id == 36 and len({frame.stem for frame in frames}) == len(frames)
    assert [frame.frame_index for frame in frames if frame.video_name == 'b.mkv'] == list(range(0, 8, stride))
    for index, item in enumerate(items, 1):
        resumed = source.iterate_frames(json.loads(json.dumps(item.position)))
        assert summarize_items(resumed) == summarize_items(items[index:])


def test_iterable_is_read_lazily():
    images = iter([make_frame(0), make_frame(1), Image.fromarray(make_frame(2)), make_frame(3)])
    frames = UnlabelledSource(images, stride=2).iterate_frames()
    assert [(frame.id, get_frame_index(frame.image)) for frame in (next(frames), next(frames))] == [(1, 0), (3, 2)]
    assert np.array_equal(next(images), make_frame(3))


@pytest.mark.parametrize('frames_after_snapshot', [0, 3])
def test_writer_output_survives_kill_and_resumes(tmp_path, frames_after_snapshot):
    def write_frames(writer, start, stop):
        for index in range(start, stop):
            writer.write(make_frame(index)[:47, :63], VARIABLE_TIMES[index] / 1000)

    writer, expected = VideoWriter(tmp_path / 'a.mp4'), list(enumerate(VARIABLE_TIMES))
    write_frames(writer, 0, 4)
    state = json.loads(json.dumps(writer.state_dict()))
    write_frames(writer, 4, 4 + frames_after_snapshot)
    killed = shutil.copy(tmp_path / 'a.mp4', tmp_path / 'killed.mp4')  # what a kill leaves on disk
    writer.close()
    assert read_video(killed) == expected[: 3 + frames_after_snapshot]
    writer = VideoWriter(killed, state)
    write_frames(writer, 4, 8)
    writer.close()
    assert read_video(killed) == expected
