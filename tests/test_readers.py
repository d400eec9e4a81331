"""Annotation formats, class names and malformed files."""

import subprocess
import sys

import pytest
from annotation_files import (
    BOXES,
    HEIGHT,
    NAMES,
    WIDTH,
    YOLO_BOX,
    YOLO_LINE,
    make_coco,
    make_voc,
    write_coco,
    write_cvat,
    write_darknet,
    write_text,
    write_tree,
    write_voc,
    write_yolo,
)
from helpers import get_real_data
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.datasets import VOCDataset
from PIL import Image, features

from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.datasets.labelled_source import load_labelled_data
from mmdet_ttaod.datasets.vocabulary import MAX_CLASSES, Vocabulary, split_prompt_context
from mmdet_ttaod.engine.config import read_config
from mmdet_ttaod.utils.errors import InputError

COCO_FILE = 'valid/_annotations.coco.json'
BOX = st.tuples(st.integers(0, 2), st.integers(2, 45), st.integers(0, 35), st.integers(0, 30), st.integers(0, 30))


def get_boxes(data):
    return [box.xywh for image in data.images for box in image.boxes]


def write_yolo_line(root, line, description='names: [cat]'):
    return write_tree(root, {'data.yaml': f'val: images\n{description}', 'images/a.jpg': None, 'labels/a.txt': line})


@pytest.mark.parametrize('write', [write_coco, write_voc, write_cvat, write_yolo, write_darknet])
@settings(max_examples=15)
@given(boxes=st.fixed_dictionaries({stem: st.lists(BOX, max_size=3) for stem in BOXES}), windows=st.booleans())
def test_boxes_round_trip(tmp_path_factory, write, boxes, windows):
    data = read_labelled(write(tmp_path_factory.mktemp('données'), boxes, windows))
    rows = [(image.file.path.stem, [(NAMES.index(b.label), *b.xywh) for b in image.boxes]) for image in data.images]
    assert rows == sorted(boxes.items())
    assert write is write_voc or list(data.categories) == NAMES


@pytest.mark.parametrize(
    ('line', 'description'),
    [
        ('0 0.5 0.5 0.4 0.5 7', ''),
        ('0.0\t.5 .5 4E-1 .5 0.93', ''),
        ('0 0,5 0,5 0,4 0,5', ''),
        ('0 0.3 0.25 0.7 0.25 0.5 0.75', ''),
        ('0 0.5 0.5 0.4 0.5 0.45 0.4 0.55 0.6', 'kpt_shape: [2, 2]'),
        ('0 0.5 0.5 0.4 0.5 0.45 0.4 2 0.55 0.6 1', 'kpt_shape: [2, 3]'),
        ('0 0.5 0.5 0.4 0.5 0.45 0.4 2', 'kpt_shape: [1, 3]'),
    ],
)
def test_yolo_line_variants(tmp_path, line, description):
    data = read_labelled(write_yolo_line(tmp_path, line, f'{description}\nnames: cat'))
    assert get_boxes(data) == [YOLO_BOX] and data.categories == {'cat': 0}


@pytest.mark.parametrize(
    ('annotation', 'expected'),
    [
        (dict(segmentation=[[1, 2, 30, 2, 30, 20], [5, 30, 6, 31, 7, 32]]), (1, 2, 29, 30)),
        (dict(bbox=[], segmentation=dict(size=[HEIGHT, WIDTH], counts=[82, 3, 37, 3, 1875])), (2, 2, 2, 3)),
        (dict(bbox=[10, 15, 30, 10], attributes=dict(rotation=90)), (20, 5, 10, 30)),
        (dict(bbox=[20, 15, 10, 10], attributes=dict(rotation=45)), (17.93, 12.93, 14.14, 14.14)),
    ],
)
def test_coco_shapes_become_enclosing_boxes(tmp_path, annotation, expected):
    write_tree(tmp_path, {'a.jpg': None, 'labels.json': make_coco('a.jpg', **annotation)})
    assert get_boxes(read_labelled(tmp_path)) == [expected]


def test_cvat_shapes_become_enclosing_boxes(tmp_path):
    shapes = (
        '<box label="cat" xtl="10" ytl="15" xbr="40" ybr="25" rotation="90"/><tag label="night"/>'
        '<polygon label="cat" points="1,2;30,2;9,20"/><mask label="cat" left="1" top="2" width="3" height="4"/>'
        '<ellipse label="cat" cx="20" cy="20" rx="10" ry="5" rotation="90"/>'
    )
    write_tree(
        tmp_path, {'a.jpg': None, 'task.xml': f'<annotations><image name="a.jpg">{shapes}</image></annotations>'}
    )
    data = read_labelled(tmp_path / 'task.xml')
    assert get_boxes(data) == [(20, 5, 10, 30), (1, 2, 29, 18), (1, 2, 3, 4), (15, 10, 10, 20)]
    assert list(data.categories) == ['cat']


def test_lvis_images_are_named_by_url(tmp_path):
    content = make_coco('unused') | dict(images=[dict(id=0, coco_url='http://host/train2017/a.jpg')])
    write_tree(tmp_path, {'annotations/lvis_v1_val.json': content, 'train2017/a.jpg': None, 'val2017/a.jpg': None})
    assert read_labelled(tmp_path).images[0].file.path == tmp_path / 'train2017/a.jpg'


def test_identical_coco_entries_count_once(tmp_path):
    write_tree(tmp_path, {'a.jpg': None, 'x.json': {key: rows * 2 for key, rows in make_coco('a.jpg').items()}})
    assert get_boxes(read_labelled(tmp_path)) == [YOLO_BOX]


def test_label_studio_notes_are_not_coco(tmp_path):
    files = {'classes.txt': 'cat\ndog\n\n', 'notes.json': dict(categories=[], info={})}
    data = read_labelled(write_tree(tmp_path, files | {'images/a.jpg': None, 'labels/a.txt': YOLO_LINE}))
    assert get_boxes(data) == [YOLO_BOX] and data.categories == dict(cat=0, dog=1)


@pytest.mark.parametrize('directory', ['NEU-DET', 'NEUDET'])
def test_cdfsod_config_reads_both_releases(tmp_path, directory):
    shots = make_coco('a.jpg', 'a.jpg')
    shots['categories'].insert(0, dict(id=0, name='DUMMY_CLS'))
    write_tree(tmp_path / directory, {'annotations/5_shot.json': shots, 'train/a.jpg': None, 'test/a.jpg': None})
    task = read_config('abme/cdfsod.py').tasks.NEUDET
    data, vocabulary = load_labelled_data(
        dict(path=tmp_path / task.shot_files['5'], images=tmp_path / task.train.images), 'shots'
    )
    assert vocabulary.names == ('cat',) and [len(image.boxes) for image in data.images] == [2]
    assert data.images[0].file.path == tmp_path / directory / 'train/a.jpg'


def test_pascal_c_ground_truth_equals_mmdet(tmp_path):
    header = f'<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>'
    files = {'Annotations/a.xml': make_voc('cat', header), 'JPEGImages/a.jpg': None, 'ImageSets/Main/test.txt': 'a'}
    write_tree(tmp_path / 'VOC2007', files)
    stock = VOCDataset(
        data_root=str(tmp_path), ann_file='VOC2007/ImageSets/Main/test.txt', data_prefix=dict(sub_data_root='VOC2007/')
    )
    data, _ = load_labelled_data({**read_config('ttaod/pascal_c.py').data, 'path': tmp_path})
    [(x, y, width, height)] = get_boxes(data)
    assert [x, y, x + width, y + height] == stock.get_data_info(0)['instances'][0]['bbox'] == [14, 9, 34, 29]
    assert get_boxes(read_labelled(tmp_path)) == [YOLO_BOX]


@pytest.mark.parametrize('labels', ['0 0.3 0.2 0.4 0.2\n', '0\t.5\t.5\t1E-1\t1e-1', ''])
def test_darknet_labels_without_image_raise(tmp_path, labels):
    (write_darknet(tmp_path, BOXES, windows=True) / 'a.JPG').unlink()
    write_text(tmp_path / 'a.txt', labels, windows=True)
    with pytest.raises(InputError, match='a.txt names the image'):
        read_labelled(tmp_path)


def test_category_zero_without_boxes_is_kept(tmp_path):
    path = write_coco(tmp_path, BOXES) / COCO_FILE
    path.write_text(path.read_text().replace('"supercategory": "things"', '"supercategory": "none"'))
    assert read_labelled(path).categories['things'] == 0


def test_classes_are_matched_by_name(tmp_path):
    path = write_coco(tmp_path, BOXES)
    data, vocabulary = load_labelled_data(
        dict(path=path, classes=['st._bernard', 'no', 'NO'], prompts={'no': 'a sign'})
    )
    assert data.categories == {'st._bernard': 2, 'no': 1} and vocabulary.texts == ('st. bernard', 'a sign')
    assert [box.label for image in data.images for box in image.boxes] == ['no', 'st._bernard']
    data, _ = load_labelled_data(dict(path=path, known_classes=['x', *NAMES]))
    assert data.categories == {'x': 4, 'no': 1, 'St. Bernard': 2, 'ünï': 3}
    assert load_labelled_data(dict(path=path, known_classes=['x']))[1].names == tuple(NAMES)


@pytest.mark.parametrize(
    ('classes', 'message'),
    [
        (['no', 'St Bernhard'], "Did you mean 'St. Bernard'"),
        (['no', 'zebra'], "'zebra' is not in .* no, St. Bernard, ünï"),
        (['no,ünï'], 'Did you mean --classes no ünï'),
        (['no ünï'], 'without quotes'),
    ],
)
def test_unmatched_class_raises(tmp_path, classes, message):
    with pytest.raises(InputError, match=message):
        load_labelled_data(dict(path=write_coco(tmp_path, BOXES), classes=classes))


@pytest.mark.parametrize(('classes', 'expected'), [(None, 'Cat'), (['cat'], 'cat'), (['CAT', 'cat'], 'CAT')])
def test_letter_case_variants_are_one_class(tmp_path, classes, expected):
    write_tree(tmp_path, {'a.xml': make_voc('Cat'), 'b.xml': make_voc('cat'), 'a.jpg': None, 'b.jpg': None})
    data, _ = load_labelled_data(dict(path=tmp_path, classes=classes))
    assert data.categories == {expected: 1}
    assert [box.label for image in data.images for box in image.boxes] == [expected] * 2


@pytest.mark.parametrize(
    ('write', 'file', 'old', 'new', 'message'),
    [
        (write_coco, COCO_FILE, '"bbox"', '"box"', "annotation 1 of .*json: it lacks 'bbox'"),
        (write_coco, COCO_FILE, '"image_id": 90', '"image_id": 1', 'image 1, which is not listed'),
        (write_coco, COCO_FILE, '"id": 89', '"id": 90', 'two images the id 90'),
        (write_coco, COCO_FILE, 'c.JPG', 'd.JPG', 'd.JPG, which does not exist'),
        (write_coco, COCO_FILE, 'c.JPG', 'a.JPG', 'Two entries share the file .*a.JPG'),
        (write_coco, COCO_FILE, '"id": 90', '"id": 90, "width": 9, "height": 9', '50 x 40, but'),
        (write_coco, COCO_FILE, ']', '', 'json is not valid JSON'),
        pytest.param(write_coco, COCO_FILE, '"images":', '"images":' + '[' * 500_000, 'nested too deeply', id='json'),
        (write_voc, 'VOC2007/Annotations/a.xml', '</annotation>', '', 'a.xml: no element found'),
        (write_voc, 'VOC2007/Annotations/a.xml', '5.0', 'nan', 'a.xml: the box .* is not finite'),
        (write_voc, 'VOC2007/ImageSets/Main/test.txt', 'c', 'd', 'has no d.xml'),
        (write_cvat, 'annotations.xml', '</annotations>', '<track/></annotations>', 'CVAT for images'),
        (write_yolo, 'valid/labels/c.txt', '1 0.5', '3 0.5', 'c.txt: class 3 is not among'),
        (write_yolo, 'valid/labels/c.txt', '1.000000', '40', 'c.txt: .*not pixels'),
        (write_yolo, 'valid/labels/c.txt', '\n', ' 0.1 0.1 2 0.2 0.2 2', 'set kpt_shape'),
        (write_yolo, 'data.yaml', 'names', 'labels', "data.yaml: it lacks 'names'"),
        (write_yolo, 'data.yaml', 'names', 'nc: 4\nnames', 'nc: 4, but 3 names'),
        (write_yolo, 'data.yaml', 'names: [', 'names: a, [', 'is one text'),
        pytest.param(write_yolo, 'data.yaml', 'names:', 'names:\n' + '- ' * 5000, 'nested too deeply', id='yaml'),
        (write_darknet, 'classes.txt', 'no\n', 'no\n\n', 'Line 2 of .*classes.txt is blank'),
    ],
)
def test_malformed_file_raises_with_cause(tmp_path, write, file, old, new, message):
    path = write(tmp_path, BOXES)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_labelled(path)


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'x.json': make_coco('a.jpg', bbox=[0.1, 0.2, 0.3, 0.4])}, 'look normalized'),
        ({'x.json': make_coco('a.jpg'), 'a.xml': make_voc()}, 'several formats: VOC, COCO'),
        ({'x.json': make_coco('a.jpg'), 'y.json': make_coco('a.jpg')}, 'splits are: x, y'),
        ({'classes.txt': 'cat', 'a.txt': YOLO_LINE, 'a.png': None}, 'could be the labels of'),
        ({'classes.txt': 'cat', 'b.txt': YOLO_LINE, 'b.heic': 'unknown codec'}, 'Cannot read the image .*b.heic'),
        ({'notes.json': {}}, 'use `ttaod run`'),
    ],
)
def test_ambiguous_directory_raises(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_labelled(write_tree(tmp_path, files | {'a.jpg': None}))


def test_every_pillow_format_is_read_and_other_files_are_reported(tmp_path, caplog):
    names = ['jp2.jp2', 'mpo.mpo', 'qoi.qoi']
    names = ['avif.avif'] * features.check('avif') + names
    write_yolo_line(tmp_path, YOLO_LINE)
    write_tree(tmp_path, {f'images/{name}': None for name in names} | {'labels/gone.txt': '', 'images/x.db': '?'})
    assert [image.file.path.name for image in read_labelled(tmp_path).images] == ['a.jpg', *names]
    assert 'Files left out (2)' in caplog.text and 'gone.txt' in caplog.text and 'x.db' in caplog.text


@pytest.mark.parametrize('name', ['a.jpg', 'a.tif'])
def test_stated_size_decides_whether_orientation_applies(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new('RGB', (WIDTH, HEIGHT)).save(tmp_path / name, exif=exif)
    for width, height, upright in ((HEIGHT, WIDTH, True), (WIDTH, HEIGHT, False)):
        content = make_coco(name) | dict(images=[dict(id=0, file_name=name, width=width, height=height)])
        assert read_labelled(write_tree(tmp_path, {'x.json': content})).images[0].file.upright == upright


def test_vocabulary_texts():
    def get_texts(names, prompts=None):
        return Vocabulary.from_names(names, prompts).texts

    assert get_texts(['Bat_(animal)', 'bat_(sports)', 'Bat_(animal)']) == ('bat animal', 'bat sports')
    assert get_texts(['Dog', 'dog'], {'Dog': 'puppy', 'dog': 'hound'}) == ('puppy', 'hound')
    assert get_texts(['Dog', 'dog', 'tench, Tinca', '{x}']) == ('dog', 'tench, tinca', 'x')
    [text] = get_texts(['package'], read_config('ttaod/odinw13.py').suite.Packages.prompts)
    assert split_prompt_context(text) == ('there is a ', 'package', ' on the porch')
    assert split_prompt_context('red car') == ('', 'red car', '')


@pytest.mark.parametrize(
    ('names', 'prompts', 'message'),
    [
        (['a_b', 'a b'], None, 'both read as'),
        (['dog'], {'dgo': 'x'}, 'Unknown class'),
        (['dog'], {'dog': '{a} {b}'}, 'one pair of braces'),
        ('dog', None, 'must be a list'),
        (['cat, traffic light'], None, '--classes cat "traffic light"'),
        (['cat,', 'dog'], None, 'looks like a list'),
        (range(MAX_CLASSES + 1), None, 'over the limit'),
    ],
)
def test_invalid_vocabulary_raises(names, prompts, message):
    with pytest.raises(InputError, match=message):
        Vocabulary.from_names(names, prompts)


def test_readers_do_not_import_torch():
    modules = ', '.join(f'mmdet_ttaod.datasets.{name}' for name in ('labelled_source', 'sources', 'exporters'))
    subprocess.run([sys.executable, '-c', f'import sys, {modules}; assert "torch" not in sys.modules'], check=True)


@pytest.mark.parametrize(
    ('name', 'split', 'image_count', 'class_count'),
    [
        ('coco_val500', None, 500, 80),
        ('coco_train50', None, 50, 80),
        ('aquarium', None, 127, 7),
        ('aquarium', 'test', 63, 7),
        ('thermal', None, 41, 2),
        ('thermal/data.yaml', 'train', 142, 2),
        ('pothole', 'valid', 133, 1),
        ('pothole', 'test', 67, 1),
        ('bccd', None, 72, 3),
        ('voc100/gts/yolo_format', 'train', 100, 20),
        ('voc100/gts/pascalvoc_format', None, 100, 20),
    ],
)
def test_real_data_sets(name, split, image_count, class_count):
    data = read_labelled(get_real_data(name), split=split)
    assert (len(data.images), len(data.categories)) == (image_count, class_count)
    assert len(get_boxes(data)) > image_count / 2
