"""The comparison of frozen and adapted detections without labels, and the pictures of detections."""

import json

import numpy as np
import pytest
import torch
from helpers import ttaod
from test_report import read_cells

from mmdet_ttaod.evaluation.comparison import ComparedImage, ComparisonWriter, count_box_changes
from mmdet_ttaod.structures.detections import Detections
from mmdet_ttaod.visualization.drawing import draw_detections

NAMES = ['<b>cat', 'dog', 'bird']
IMAGE = np.zeros((40, 60, 3), np.uint8)


def make_detections(boxes, labels):
    return Detections(
        torch.tensor(boxes).view(-1, 4), torch.tensor(labels).long(), torch.linspace(0.9, 0.5, len(labels))
    )


def make_grid(count, label=0, columns=20):
    """Disjoint boxes in rows of `columns`, in the top half of an image."""
    corners = [((index % columns) / columns, (index // columns) * 0.05) for index in range(count)]
    return make_detections([[x, y, x + 0.04, y + 0.04] for x, y in corners], [label] * count)


def write_images(writer, image_ids):
    """Image i has i + 1 frozen boxes. From the eleventh image on, a filter leaves one box of another class."""
    for image_id in image_ids:
        frozen, is_filtered = make_grid(image_id + 1), image_id > 10
        image = ComparedImage(image_id, f'<i>{image_id}.jpg', IMAGE, frozen, make_grid(1, 1) if is_filtered else frozen)
        counts = {'images': 1, 'passes': 1 + is_filtered, 'corrected/noisy': int(is_filtered), 'loss': 0.3}
        writer.write_batch([image], counts, seconds=0.3, frozen_seconds=0.2)


def test_boxes_match_one_to_one_within_a_class():
    box, near, far, point = [0, 0, 0.4, 0.4], [0.05, 0, 0.45, 0.4], [0.2, 0, 0.6, 0.4], [1, 1, 1, 1]
    frozen = make_detections([box, box, box, point], [0, 1, 2, 2])
    adapted = make_detections([near, box, far, point], [0, 0, 1, 2])
    assert count_box_changes(frozen, adapted) == dict(
        kept=[[0, 1], [2, 1]], gained=[[0, 1], [1, 1]], lost=[[1, 1], [2, 1]]
    )
    assert count_box_changes(frozen[:0], adapted[:1]) == dict(kept=[], gained=[[0, 1]], lost=[])


def test_report_shows_changes_timeline_and_cost(tmp_path):
    write_images(ComparisonWriter(tmp_path, NAMES), range(1, 31))
    (tmp_path / 'summary.json').write_text(
        json.dumps(dict(method='auto', detector='owl', adaptation=dict(notes=['A note.'])))
    )
    ttaod('report', tmp_path)
    cells, page = read_cells(tmp_path), (tmp_path / 'report.html').read_text(encoding='utf-8')

    def get_row(table, row):
        return [value for key, value in cells.items() if key[:2] == (table, row)]

    assert get_row('Boxes for each class', '<b>cat') == [495, 65, 0, 430]
    assert get_row('Boxes for each class', 'dog') == [0, 20, 20, 0]
    assert get_row('What was switched on, and when', 'filter for noisy images') == [20, 11, 30]
    assert get_row('Cost', 'seconds per image') == [0.2, 0.3, 1.5]
    assert get_row('Cost', 'forward passes per image') == [1, 1.6667, 1.6667]
    positions = [page.find(f'&lt;i&gt;{image_id}.jpg') for image_id in range(30, 17, -1)]
    assert positions[-1] == -1 and positions[0] > 0 and positions[:-1] == sorted(positions[:-1])
    assert page.count('data:image/jpeg') == len(list(tmp_path.glob('baseline/*.jpg'))) == 24
    assert 'accuracy was not measured' in page and 'A note.' in page and '<b>' not in page and '<i>' not in page


def test_resumed_comparison_equals_an_uninterrupted_one(tmp_path):
    write_images(ComparisonWriter(tmp_path / 'whole', NAMES), range(1, 28))
    writer = ComparisonWriter(tmp_path / 'resumed', NAMES)
    write_images(writer, range(1, 24))
    state = json.loads(json.dumps(writer.state_dict()))
    write_images(writer, range(24, 27))
    with writer.path.open('a') as file:
        file.write('{"images": [')
    ttaod('report', tmp_path / 'resumed')
    assert 'unfinished' in (tmp_path / 'resumed/report.md').read_text()
    write_images(ComparisonWriter(tmp_path / 'resumed', NAMES, state=state), range(24, 28))
    whole, resumed = (
        {path.name: path.read_bytes() for path in (tmp_path / name / 'baseline').iterdir()}
        for name in ('whole', 'resumed')
    )
    assert whole == resumed


def test_comparison_without_pictures_writes_no_pixels(tmp_path):
    write_images(ComparisonWriter(tmp_path, NAMES, save_pictures=False), [11])
    ttaod('report', tmp_path)
    page = (tmp_path / 'report.html').read_text(encoding='utf-8')
    assert not list(tmp_path.rglob('*.jpg')) and 'image/jpeg' not in page and 'gained 1 × dog' in page


@pytest.mark.parametrize('count', [3, 200])
def test_captions_cover_little_of_a_picture(count):
    image, detections = np.zeros((480, 640, 3), np.uint8), make_grid(count, label=4, columns=min(count, 20))
    picture = np.array(draw_detections(image, detections, ['a long\nclass name'] * 5))
    centers = ((detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2 * torch.tensor([640, 480])).long().numpy()
    has_text = (picture == 255).all(2)  # Label 4 is blue, with white text.
    if count == 200:  # Only the legend has text, and no box is covered.
        assert has_text[-20:].any() and not has_text[:-20].any() and not picture[centers[:, 1], centers[:, 0]].any()
    else:
        assert all(part.any() for part in np.array_split(has_text[:20], 3, axis=1)) and not has_text[-20:].any()
    assert not image.any()


def test_captions_leave_most_of_a_small_picture_visible():
    corners = [(column / 4, row / 6) for row in range(6) for column in range(4)]
    detections = make_detections([[x, y, x + 0.01, y + 0.01] for x, y in corners], [0] * 24)
    picture = np.array(draw_detections(np.zeros((260, 260, 3), np.uint8), detections, ['cat']))
    assert 0.05 < picture.any(2).mean() < 0.1
