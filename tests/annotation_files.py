"""Writes small data sets in each annotation format."""

import json

from PIL import Image

WIDTH, HEIGHT = 50, 40
NAMES = ['no', 'St. Bernard', 'ünï']
BOXES = {'a': [(0, 5, 6, 20, 10), (2, 30, 20, 25, 0)], 'b.1': [], 'c': [(1, 0, 0, 50, 40)]}
YOLO_LINE, YOLO_BOX = '0 0.5 0.5 0.4 0.5\n', (15, 10, 20, 20)


def write_text(path, text, windows=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.replace('\n', '\r\n').encode('utf-8-sig') if windows else text.encode())
    return path


def write_image(path, color=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new('RGB', (WIDTH, HEIGHT), color).save(path)
    return path


def write_tree(root, files):
    """Write each relative path of `files`: a text, a dict as JSON, or an image for None."""
    for name, content in files.items():
        if content is None:
            write_image(root / name)
        else:
            write_text(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def make_coco(*file_names, **annotation):
    """Return COCO content with one box of `cat` in each image."""
    annotation = annotation or dict(bbox=YOLO_BOX)
    return dict(
        images=[dict(id=index, file_name=str(name)) for index, name in enumerate(file_names)],
        categories=[dict(id=1, name='cat')],
        annotations=[dict(id=index, image_id=index, category_id=1, **annotation) for index in range(len(file_names))],
    )


def make_voc(name='cat', header=''):
    box = '<bndbox><xmin>15</xmin><ymin>10</ymin><xmax>35</xmax><ymax>30</ymax></bndbox>'
    return f'<annotation>{header}<object><name>{name}</name>{box}</object></annotation>'


def write_coco(root, boxes, windows=False):
    """As Roboflow does, with ids out of order and no optional field."""
    write_tree(root, {f'valid/{stem}.JPG': None for stem in boxes})
    ids = {stem: 90 - index for index, stem in enumerate(boxes)}
    prefix = 'C:\\me\\' if windows else ''
    content = dict(
        categories=[dict(id=0, name='things', supercategory='none')]
        + [dict(id=index + 1, name=name, supercategory='things') for index, name in enumerate(NAMES)][::-1],
        images=[dict(id=ids[stem], file_name=f'{prefix}{stem}.JPG') for stem in reversed(boxes)],
        annotations=[
            dict(image_id=ids[stem], category_id=label + 1, bbox=box) for stem in boxes for label, *box in boxes[stem]
        ],
    )
    write_text(root / 'valid/_annotations.coco.json', json.dumps(content, indent=1, ensure_ascii=False), windows)
    return root


def write_voc(root, boxes, windows=False):
    write_tree(root, {f'VOC2007/JPEGImages/{stem}.JPG': None for stem in boxes})
    for stem in boxes:
        objects = ''.join(
            f'<object><name> {NAMES[label]}\n</name><bndbox><xmin>{x}.0</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax>'
            f'<ymax>{y + h}</ymax></bndbox><part><name>hand</name></part></object>\n'
            for label, x, y, w, h in boxes[stem]
        )
        header = '<filename>a.JPG</filename><size><width>0</width><height>0</height></size>'
        write_text(root / f'VOC2007/Annotations/{stem}.xml', f'<annotation>{header}\n{objects}</annotation>', windows)
    write_text(root / 'VOC2007/ImageSets/Main/test.txt', '\n'.join(boxes) + '\n\n', windows)
    write_text(root / 'VOC2007/ImageSets/Main/val.txt', 'a', windows)
    write_text(root / 'VOC2007/ImageSets/Main/no_test.txt', 'a  1\nc -1\n', windows)
    return root


def write_cvat(root, boxes, windows=False):
    write_tree(root, {f'images/{stem}.JPG': None for stem in boxes})
    labels = ''.join(f'<label><name>{name}</name></label>' for name in NAMES)
    images = ''.join(
        f'<image name="{stem}.JPG" width="{WIDTH}" height="{HEIGHT}">\n'
        + ''.join(
            f'<box label="{NAMES[c]}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>' for c, x, y, w, h in rows
        )
        + '</image>'
        for stem, rows in boxes.items()
    )
    text = f'<annotations><meta><task><labels>{labels}</labels></task></meta>\n{images}</annotations>'
    write_text(root / 'annotations.xml', text, windows)
    return root


def write_yolo(root, boxes, windows=False):
    write_tree(root, {f'valid/images/{stem}.JPG': None for stem in boxes})
    for stem in boxes:
        lines = [
            f'{c} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n'
            for c, x, y, w, h in boxes[stem]
        ]
        write_text(root / f'valid/labels/{stem}.txt', ''.join(lines), windows)
    directory = 'D:\\sets\\valid\\images' if windows else '../valid/images'
    text = f'train: /gone/train/images\nval: {directory}\nnames: [{", ".join(NAMES)}]\n'
    return write_text(root / 'data.yaml', text, windows)


def write_darknet(root, boxes, windows=False):
    """Labels beside their images, among the other text files of a download."""
    write_yolo(root, boxes, windows).unlink()
    for path in list(root.glob('valid/*/*')):
        path.rename(root / path.name)
    for directory in ('valid/images', 'valid/labels', 'valid'):
        (root / directory).rmdir()
    texts = {'classes.txt': '\n'.join(NAMES), 'README.txt': '3 images\n', 'LICENSE': 'MIT', 'train.txt': 'a.JPG\n'}
    for name, text in texts.items():
        write_text(root / name, text, windows)
    return root
