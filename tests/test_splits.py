"""Which split is read, and which file stands for each annotated image."""

import shutil

import numpy as np
import pytest
from annotation_files import YOLO_BOX, YOLO_LINE, make_coco, make_voc, write_image, write_tree

from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.datasets.formats.image_locator import map_image_paths
from mmdet_ttaod.datasets.images import read_image
from mmdet_ttaod.datasets.labelled_source import LabelledSource, load_labelled_data
from mmdet_ttaod.datasets.transforms.corruptions import corrupt
from mmdet_ttaod.engine.config import read_config
from mmdet_ttaod.engine.corrupting import write_corrupted
from mmdet_ttaod.utils.errors import InputError


def make_yolo(*image_names):
    labels = {name.replace('images/', 'labels/').replace('.jpg', '.txt'): YOLO_LINE for name in image_names}
    return dict.fromkeys(image_names) | labels


def make_cvat(subset, name):
    return f'<image name="{name}" subset="{subset}"><box label="cat" xtl="15" ytl="10" xbr="35" ybr="30"/></image>'


# The files of one split in each layout. `s` is the split and `n` the stem of its only image.
LAYOUTS = dict(
    coco=lambda s, n: {f'annotations/instances_{s}2017.json': make_coco(f'{n}.jpg'), f'{s}2017/{n}.jpg': None},
    coco_cvat=lambda s, n: {f'annotations/instances_{s}.json': make_coco(f'{n}.jpg'), f'images/{s}/{n}.jpg': None},
    roboflow=lambda s, n: {f'{s}/_annotations.coco.json': make_coco(f'{n}.jpg'), f'{s}/{n}.jpg': None},
    voc=lambda s, n: {f'ImageSets/Main/{s}.txt': n, f'Annotations/{n}.xml': make_voc(), f'JPEGImages/{n}.jpg': None},
    voc_directories=lambda s, n: {f'{s}/{n}.xml': make_voc(), f'{s}/{n}.jpg': None},
    voc_nested=lambda s, n: {f'annotations/{s}/{n}.xml': make_voc(), f'images/{s}/{n}.jpg': None},
    yaml_implicit=lambda s, n: {'data.yaml': 'names: [cat]'} | make_yolo(f'{s}/images/{n}.jpg'),
    darknet_cvat=lambda s, n: (
        {'obj.names': 'cat', f'{s}.txt': f'data/obj_{s}_data/{n}.jpg'} | make_yolo(f'obj_{s}_data/{n}.jpg')
    ),
    darknet_lists=lambda s, n: {'obj.names': 'cat', f'{s}.txt': f'C:\\x\\obj\\{n}.jpg'} | make_yolo(f'obj/{n}.jpg'),
    darknet_nested=lambda s, n: {'classes.txt': 'cat'} | make_yolo(f'images/{s}/{n}.jpg'),
    darknet_directories=lambda s, n: {'classes.txt': 'cat'} | make_yolo(f'{s}/images/{n}.jpg'),
    darknet_roboflow=lambda s, n: {f'{s}/_darknet.labels': 'cat'} | make_yolo(f'{s}/{n}.jpg'),
)


def read_stems(path, purpose='scoring', **settings):
    data, _ = load_labelled_data(dict(path=path, **settings), purpose)
    assert all([box.xywh for box in image.boxes] == [YOLO_BOX] for image in data.images)
    return [image.file.path.stem for image in data.images]


@pytest.mark.parametrize('layout', LAYOUTS)
def test_split_selection(tmp_path, layout):
    write_tree(tmp_path, LAYOUTS[layout]('Valid', 'v'))
    with pytest.raises(InputError, match='no training split'):
        read_stems(tmp_path, 'shots')
    write_tree(tmp_path, LAYOUTS[layout]('train', 't'))
    assert read_stems(tmp_path) == read_stems(tmp_path, 'shots', split='val') == ['v']
    assert read_stems(tmp_path, 'shots') == read_stems(tmp_path, split='train') == ['t']
    for split in ('test', 'night'):
        with pytest.raises(InputError, match=f'no split {split!r}'):
            read_stems(tmp_path, split=split)


@pytest.mark.parametrize(
    'files', [{'x.json': make_coco('a.jpg')}, {'a.xml': make_voc()}, {'classes.txt': 'cat', 'a.txt': YOLO_LINE}]
)
def test_unsplit_data_has_no_named_split(tmp_path, files):
    write_tree(tmp_path / 'test', files | {'a.jpg': None})
    assert read_stems(tmp_path / 'test', 'shots') == read_stems(tmp_path / 'test', split='test') == ['a']
    directory = (tmp_path / 'test').rename(tmp_path / 'photos')
    assert read_stems(directory, 'shots') == ['a']
    with pytest.raises(InputError, match="no split 'train'. It is not divided"):
        read_stems(directory, split='train')


def test_cvat_subsets(tmp_path):
    xml = f'<annotations>{make_cvat("Train", "a.jpg")}{make_cvat("Validation", "a.jpg")}</annotations>'
    write_tree(tmp_path, {'annotations.xml': xml} | make_yolo('images/Train/a.jpg', 'images/Validation/a.jpg'))
    assert read_labelled(tmp_path).images[0].file.path == tmp_path / 'images/Validation/a.jpg'
    lists = {f'{name}.txt': f'data/images/{name}/a.jpg' for name in ('Train', 'Validation')}
    write_tree(
        tmp_path, lists | {'data.yaml': 'Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: {0: cat}'}
    )
    assert read_labelled(tmp_path).images[0].file.path == tmp_path / 'images/Validation/a.jpg'


def test_ambiguous_split_raises(tmp_path):
    write_tree(tmp_path, {f'instances_val{year}.json': make_coco('a.jpg') for year in (2014, 2017)} | {'a.jpg': None})
    assert read_stems(tmp_path, split='val2014') == ['a']
    with pytest.raises(InputError, match='could be val2014 or val2017'):
        read_stems(tmp_path)


def test_yaml_path_as_written_wins_and_another_split_never_substitutes(tmp_path):
    description = 'train: /x/train/images\nval: valid/images\ntest: ../night/valid/images\nboth: [valid/images, ../night/valid/images]\nnames: [cat]'
    files = make_yolo('day/valid/images/d.jpg', 'night/valid/images/n.jpg', 'day/images/other.jpg')
    path = write_tree(tmp_path, files | {'day/data.yaml': description}) / 'day'
    assert read_stems(path, split='test') == ['n'] and read_stems(path, split='both') == ['d', 'n']
    shutil.rmtree(tmp_path / 'night')
    for split in ('test', 'train', 'both'):
        with pytest.raises(InputError, match='which does not exist'):
            read_stems(path, split=split)


@pytest.mark.parametrize('listed', [True, False])
def test_voc_subdirectories(tmp_path, listed):
    stems = ['a', 'night/a']
    files = {f'Annotations/{stem}.xml': make_voc(header='<filename>a.jpg</filename>') for stem in stems}
    files |= {'ImageSets/Main/default.txt': 'a\nnight\\a'} if listed else {}
    paths = [write_image(tmp_path / f'JPEGImages/{stem}.jpg') for stem in stems]
    assert [image.file.path for image in read_labelled(write_tree(tmp_path, files)).images] == paths
    paths[1].unlink()
    with pytest.raises(InputError, match='night/a.jpg, which does not exist'):
        read_labelled(tmp_path)


@pytest.mark.parametrize(
    ('names', 'files', 'expected'),
    [
        (['/gone/a.jpg'], ['a.png'], ['a.png']),
        (['a.jpg'], ['a.jpg', 'a.png', 'old/a.jpg'], ['a.jpg']),
        (['\u00fc.jpg'], ['u\u0308.jpg'], ['u\u0308.jpg']),
        (['A.JPG'], ['a.jpg'], ['a.jpg']),
        (['a.jpg'], ['train/a.jpg', 'val/a.jpg'], ['val/a.jpg']),
        (['x/1/a.jpg', 'x/2/a.jpg'], ['1/a.png', '2/a.png'], ['1/a.png', '2/a.png']),
        (['a.jpg'], ['train/a.jpg'], 'is not in'),
        (['a.jpg'], ['a.png', 'a.bmp'], 'could be'),
        (['a.jpg'], ['1/a.jpg', '2/a.jpg'], 'could be'),
        (['2/a.jpg'], ['1/a.jpg'], 'is not in'),
        (['1/a.jpg', '2/a.jpg'], ['1/a.jpg', 'a.jpg'], '2/a.jpg, which is not in'),
    ],
)
def test_image_directory_mapping(tmp_path, names, files, expected):
    path = write_tree(tmp_path / 'labels', {'val.json': make_coco(*names)})
    directory = write_tree(tmp_path / 'copy', dict.fromkeys(files))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_labelled(path, directory)
    else:
        assert [image.file.path for image in read_labelled(path, directory).images] == [directory / n for n in expected]


def test_yolo_labels_of_a_run_are_read_with_its_images(tmp_path):
    outputs = {'images.json': make_coco('a.jpg'), 'predictions.json': '[]', 'annotated/a.jpg': None}
    write_tree(tmp_path / 'out', outputs | {'classes.txt': 'cat', 'labels/a.txt': YOLO_LINE})
    assert read_stems(tmp_path / 'out', images=write_tree(tmp_path / 'photos', {'a.jpg': None})) == ['a']


def test_yolo_labels_without_the_original_images(tmp_path):
    write_tree(
        tmp_path, {'data.yaml': 'val: images/val\nnames: [cat]', 'labels/val/a.txt': YOLO_LINE, 'copy/a.png': None}
    )
    assert read_stems(tmp_path, images=tmp_path / 'copy') == ['a']


@pytest.mark.parametrize('layout', ['coco_absolute', 'yolo_nested', 'yolo_list', 'voc'])
def test_corrupted_directory_maps_each_image(tmp_path, layout):
    root, names = tmp_path / 'set', ['images/a.jpg', 'images/sub/a.jpg', 'images/sub/b.jpg']
    files = dict(
        coco_absolute={'val.json': make_coco(*(root / name for name in names))},
        yolo_nested={'data.yaml': 'val: images\nnames: [cat]'},
        yolo_list={'data.yaml': 'val: v.txt\nnames: [cat]', 'v.txt': '\n'.join(str(root / name) for name in names)},
        voc={name.replace('images', 'Annotations').replace('jpg', 'xml'): make_voc() for name in names},
    )[layout]
    write_tree(root, make_yolo(*names) | files)
    for index, name in enumerate(names):
        write_image(root / name, (60 * index, 99, 0))
    cfg = read_config('ttaod/own_data.py')
    cfg.merge_from_dict(
        {'data.path': str(root), 'corruption': 'gaussian_noise', 'limit': 2, 'corruption_jpeg_quality': 80}
    )
    assert write_corrupted(cfg, tmp_path / 'out', 1) == (2, 0)
    source, directory = LabelledSource(cfg.data), tmp_path / 'out/gaussian_noise/5'
    clean, corrupted = source.load(2), source.load(2, directory)
    assert [image.file.path for image in corrupted.images] == [directory / 'a.png', directory / 'sub/a.png']
    assert corrupted.digest == clean.digest
    assert map_image_paths([root / names[1], root / names[0]], directory) == [
        directory / 'sub/a.png',
        directory / 'a.png',
    ]
    expected = corrupt(read_image(root / names[1]), 'gaussian_noise', 5, 0, 'a', jpeg_quality=80)
    assert np.array_equal(read_image(corrupted.images[1].file.path), expected)
    with pytest.raises(InputError, match=r'sub/b(\.jpg)?, which is not in'):
        source.load(None, directory)


def test_corrupted_directory_of_another_split_raises(tmp_path):
    write_tree(tmp_path / 'set', LAYOUTS['roboflow']('train', 'a') | LAYOUTS['roboflow']('valid', 'a'))
    cfg = read_config('ttaod/own_data.py')
    cfg.merge_from_dict({'data.path': str(tmp_path / 'set'), 'data.split': 'train', 'corruption': 'contrast'})
    write_corrupted(cfg, tmp_path / 'out', 1)
    with pytest.raises(InputError, match="split 'train', not of 'valid'"):
        read_labelled(tmp_path / 'set', tmp_path / 'out/contrast/5')
    cfg.data.split = 'valid'
    with pytest.raises(InputError, match='was written from'):
        write_corrupted(cfg, tmp_path / 'out', 1)
