"""Our scores against pycocotools' and mmdet's."""

import json
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from helpers import SHAPES, get_real_data, write_shapes
from mmdet.evaluation.functional import eval_map
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.evaluation.scores import compute_scores, compute_table_scores, to_ground_truth_table
from mmdet_ttaod.evaluation.summary import METRICS, aggregate_domains, aggregate_seeds
from mmdet_ttaod.evaluation.tables import build_domain_table


@pytest.fixture(autouse=True)
def use_thread_pool_in_mmdet(monkeypatch):
    """A fresh process cannot import mmdet's scorer on mmcv-lite, and its pool would block forever."""
    monkeypatch.setattr('mmdet.evaluation.functional.mean_ap.Pool', ThreadPool)


def check_against_references(data, table):
    scores, ground_truth = compute_scores(data, table), to_ground_truth_table(data)
    coco = COCO()
    coco.dataset = dict(
        info={},
        images=[dict(id=index) for index in range(len(data.images))],
        categories=[dict(id=label) for label in range(len(data.categories))],
        annotations=[
            dict(
                id=number,
                image_id=int(image),
                category_id=int(label),
                bbox=box,
                area=box[2] * box[3],
                iscrowd=int(ignored),
            )
            for number, (image, *box, ignored, label) in enumerate(ground_truth.tolist(), 1)
        ],
    )
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(table), 'bbox')
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 5 < scores['mAP'] < 95
    assert [scores['mAP'], scores['AP50'], scores['AP75']] == pytest.approx(100 * evaluation.stats[:3], abs=1e-9)
    per_class = 100 * evaluation.eval['precision'][..., 0, 2].mean((0, 1))
    assert [entry['AP'] for entry in scores['classes'].values()] == pytest.approx(per_class, abs=1e-9)

    def to_corners(rows):
        return np.c_[rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5], rows[:, 5]]

    detections, annotations = [], []
    for image in range(len(data.images)):
        predicted, reference = table[table[:, 0] == image], ground_truth[ground_truth[:, 0] == image]
        detections.append([to_corners(predicted[predicted[:, 6] == label]) for label in range(len(data.categories))])
        regular, ignored = reference[reference[:, 5] == 0], reference[reference[:, 5] == 1]
        annotations.append(
            dict(
                bboxes=to_corners(regular)[:, :4],
                labels=regular[:, 6],
                bboxes_ignore=to_corners(ignored)[:, :4],
                labels_ignore=ignored[:, 6],
            )
        )
    voc = eval_map(
        detections,
        annotations,
        dataset='voc07',
        eval_mode='11points',
        use_legacy_coordinate=True,
        nproc=1,
        logger='silent',
    )
    assert scores['VOC_AP50'] == pytest.approx(100 * voc[0], abs=1e-3)


def test_jittered_boxes_with_crowds_match_the_references(tmp_path):
    data = read_labelled(write_shapes(tmp_path, range(30)))
    for image in data.images[::4]:
        image.boxes[0] = image.boxes[0]._replace(ignored=True)
    generator = np.random.default_rng(0)
    table = to_ground_truth_table(data).repeat(3, 0)
    table[:, 1:5] += generator.normal(0, 2.5, (len(table), 4))
    table[:, 5], table[::5, 6] = generator.random(len(table)), 1 - table[::5, 6]
    check_against_references(data, table)


def read_voc100_detections(data):
    content = json.loads(get_real_data('voc100/dets/coco_format/coco_dets.json').read_text())
    files, names = [image.file.path.name for image in data.images], list(data.categories)
    images = {image['id']: files.index(image['file_name']) for image in content['images']}
    labels = {category['id']: names.index(category['name']) for category in content['categories']}
    return np.array(
        [[images[a['image_id']], *a['bbox'], a['score'], labels[a['category_id']]] for a in content['annotations']]
    )


def test_real_detections_match_the_references():
    data = read_labelled(get_real_data('voc100/gts/pascalvoc_format'))
    check_against_references(data, read_voc100_detections(data))


def test_voc100_scores_the_same_from_every_format():
    scores = []
    for name in ('coco_format_v1', 'coco_format_v2/instances_v2.json', 'yolo_format', 'pascalvoc_format'):
        data = read_labelled(get_real_data(f'voc100/gts/{name}'))
        for image in data.images:
            image.boxes = [box._replace(ignored=False) for box in image.boxes]
        scores.append(compute_scores(data, read_voc100_detections(data)))
    assert {entry['boxes'] for entry in scores} == {273} and 5 < scores[0]['mAP'] < 95
    assert [entry['mAP'] for entry in scores] == pytest.approx([scores[0]['mAP']] * 4, abs=1e-6)


def test_no_detections_score_zero(shapes):
    scores = compute_scores(read_labelled(shapes), np.zeros((0, 7)))
    assert [scores[metric] for metric in METRICS] == [0, 0, 0, 0]


def test_mpc_covers_benchmark_corruptions_and_rpc_is_relative_to_clean():
    values = dict(clean=40, fog=30, snow=10, spatter=5)
    summary = aggregate_domains(
        {name: dict.fromkeys(METRICS, value) | dict(corruption=name) for name, value in values.items()}
    )
    assert (summary['mean']['mAP'], summary['mPC']['mAP'], summary['rPC']['mAP']) == (15, 20, 50)


def test_seeds_are_averaged_for_each_domain_and_over_domains():
    def make_scores(value):
        classes = dict(cat=dict(AP=value), dog=None)
        return dict.fromkeys(METRICS, value) | dict(
            corruption='fog', classes=classes, metrics=dict(own=value, text='a')
        )

    domains = dict(
        a=aggregate_seeds([make_scores(10), make_scores(30)]), b=aggregate_seeds([make_scores(50), make_scores(40)])
    )
    assert (domains['a']['mAP'], domains['a']['std']['mAP']) == pytest.approx((20, 200**0.5))
    assert domains['a']['classes'] == dict(cat=dict(AP=20), dog=None) and domains['a']['metrics'] == dict(
        own=20, text='a'
    )
    summary = aggregate_domains(domains)
    assert (summary['mean']['mAP'], summary['std']['mAP']) == pytest.approx((32.5, 12.5**0.5))


def get_perfect_predictions(data):
    table = to_ground_truth_table(data)
    table[:, 5] = np.linspace(0.9, 0.5, len(table))
    return table


def test_scores_without_ground_truth_are_undefined_and_left_out_of_means(shapes):
    labelled, empty = read_labelled(shapes), read_labelled(shapes)
    table = get_perfect_predictions(labelled)
    for image in empty.images:
        image.boxes = []
    scores = compute_scores(empty, table)
    assert [scores[metric] for metric in METRICS] == [None] * 4 and set(scores['curves']['part_mAP']) == {None}
    assert 'undefined' in scores['notes'][0]
    domains = {
        name: aggregate_seeds([compute_scores(data, table) | dict(corruption=None)] * 2)
        for name, data in (('empty', empty), ('labelled', labelled))
    }
    summary = aggregate_domains(domains)
    assert (summary['mean']['mAP'], summary['std']['mAP']) == (100, 0)
    assert aggregate_domains(dict(empty=domains['empty']))['mean']['mAP'] is None
    grid = build_domain_table(dict(auto=dict(summary, domains=domains)), 'mAP').to_grid()
    assert grid[1] == ['auto', 'undefined', '100.0 ± 0.0', '100.0 ± 0.0']


def test_dense_images_get_a_note_and_max_detections_raises_the_cap(tmp_path):
    data = read_labelled(write_shapes(tmp_path, [0]))
    box = data.images[0].boxes[0]
    data.images[0].boxes = [box._replace(xywh=(4 * (index % 16), 4 * (index // 16), 3, 3)) for index in range(250)]
    capped, raised = (compute_scores(data, get_perfect_predictions(data), cap) for cap in (100, 250))
    assert capped['mAP'] == pytest.approx(100 * 41 / 101) and "COCO's cap of 100" in capped['notes'][0]
    assert (raised['mAP'], raised['notes']) == (100, [])


def test_curves_follow_the_stream_order(tmp_path):
    data = read_labelled(write_shapes(tmp_path, range(20)))
    table = get_perfect_predictions(data)
    table = table[table[:, 0] % 2 == 1]
    order = [*range(0, 20, 2), *range(19, 0, -2)]
    curves = compute_table_scores(to_ground_truth_table(data), table, SHAPES, order, pseudo_labels=table[-1:])['curves']
    assert curves['part_mAP'] == pytest.approx([0] * 5 + [100] * 5) and curves['part_ends'] == list(range(2, 21, 2))
    assert curves['part_pseudo_labels'] == [0] * 5 + [0.5] + [0] * 4
