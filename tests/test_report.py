"""`ttaod report` on runs of `ttaod test`."""

import csv
import json
import re
import shutil
import subprocess
import sys

import pytest
from helpers import predictions, run_test, ttaod, write_shapes

from mmdet_ttaod.utils.errors import InputError

NAMES = ['=1+1|a_b', '<b>$\\x&%']
SHIFT = ('--corruption', 'none', 'fog', '--severity', 1)
GAIN = 'Gain over frozen, COCO mAP'


@pytest.fixture(scope='module')
def runs(owl, tmp_path_factory):
    """Work directories on images that are labelled with the frozen detector's best box of each class."""
    root = tmp_path_factory.mktemp('runs')
    data = write_shapes(root / 'data', range(6), names=NAMES)
    run_test(root / 'labelling', owl, data, method='frozen')
    boxes = {(box['image_id'], box['category_id']): box for box in reversed(predictions(root / 'labelling'))}.values()
    annotations = [dict(box, id=number) for number, box in enumerate(boxes, 1)]
    data.write_text(json.dumps(dict(json.loads(data.read_text()), annotations=annotations)))
    run_test(root / 'frozen', owl, data, *SHIFT, method='frozen')
    run_test(root / 'ttaod', owl, data, *SHIFT, '--protocol', 'continual')
    run_test(root / 'tent', owl, data, *SHIFT, '--baseline', method='tent')
    return root


def read_cells(directory):
    rows = csv.DictReader((directory / 'report.csv').read_text(encoding='utf-8').splitlines())
    return {(row['table'], row['row'], row['column']): float(row['value'] or 'nan') for row in rows}


def read_results(work_dir):
    return json.loads((work_dir / 'results.json').read_text())


def copy_run(source, destination, edit_results):
    shutil.copytree(source, destination)
    results = read_results(destination)
    edit_results(results)
    (destination / 'results.json').write_text(json.dumps(results))
    return destination


@pytest.mark.parametrize('baseline_run', ['frozen', 'tent'])
def test_gain_is_measured_against_any_baseline_on_the_same_images(runs, tmp_path, baseline_run):
    ttaod('report', runs / 'ttaod', runs / baseline_run, '--out', tmp_path)
    for domain in ('clean', 'fog'):
        frozen, adapted = (read_results(runs / name)['domains'][domain]['mAP'] for name in ('frozen', 'ttaod'))
        assert read_cells(tmp_path)[GAIN, 'ttaod', domain] == pytest.approx(adapted - frozen, abs=1e-4)
        assert 0 < frozen < 100 and 0 < adapted < 100 and abs(adapted - frozen) > 0.01


@pytest.mark.parametrize(
    'edit_results',
    [
        lambda results: results['domains']['fog'].update(digest='other'),
        lambda results: results['domains']['fog'].update(severity=5),
        lambda results: results['settings']['data'].update(images='night'),
        lambda results: results['settings']['data'].update(path='/other/shapes.json'),
        lambda results: results['settings']['data'].update(prompts={NAMES[0]: 'cat'}),
        lambda results: (
            results['settings'].update(fingerprint='other')
            or results['settings']['model']['detector'].update(checkpoint='other')
        ),
    ],
    ids=['labels', 'severity', 'images', 'path', 'prompts', 'weights'],
)
def test_no_gain_is_reported_under_other_conditions(runs, tmp_path, edit_results):
    ttaod('report', copy_run(runs / 'frozen', tmp_path / 'frozen', edit_results), runs / 'ttaod')
    cells = read_cells(tmp_path / 'frozen')
    assert ('COCO mAP', 'ttaod', 'fog') in cells and (GAIN, 'ttaod', 'fog') not in cells


def test_names_are_escaped_and_notes_appear_once(runs, tmp_path):
    ttaod('report', runs / 'frozen', runs / 'ttaod', '--out', tmp_path, '--metric', 'AP50')
    text = {suffix: (tmp_path / f'report.{suffix}').read_text(encoding='utf-8') for suffix in ('md', 'tex', 'html')}
    expected = read_results(runs / 'ttaod')['domains']['fog']
    assert read_cells(tmp_path)['COCO AP50', 'ttaod', 'fog'] == pytest.approx(expected['AP50'], abs=1e-4)
    assert ('COCO AP for each class', "'=1+1|a_b", 'ttaod') in read_cells(tmp_path)
    assert r'| =1+1\|a\_b |' in text['md'] and r'\<b\>' in text['md']
    assert r'\textless{}b\textgreater{}\$\textbackslash{}x\&\% &' in text['tex']
    assert '&lt;b&gt;$\\x&amp;%' in text['html'] and '<b>' not in text['html'] and 'crops' in text['html']
    assert set(re.findall(r'(?:src|href)="(\w+)', text['html'])) == {'data'}
    assert text['html'].count(expected['adaptation']['notes'][0]) == 1


def test_run_without_ground_truth_is_reported_as_undefined(owl, tmp_path):
    data = write_shapes(tmp_path / 'data', range(2))
    data.write_text(json.dumps(dict(json.loads(data.read_text()), annotations=[])))
    assert run_test(tmp_path / 'run', owl, data, '--baseline', method='tent')['mean']['mAP'] is None
    ttaod('report', tmp_path / 'run')
    markdown = (tmp_path / 'run/report.md').read_text()
    assert markdown.count('| tent | undefined |') == 2 and 'no ground-truth box' in markdown


@pytest.mark.parametrize('suffix', ['md', 'csv', 'tex', 'html'])
def test_report_replaces_only_an_earlier_report(runs, tmp_path, suffix):
    path = tmp_path / f'report.{suffix}'
    path.write_text('# Adaptation report\n\n- my notes')
    with pytest.raises(InputError, match=f'report.{suffix} exists and was not written by this command'):
        ttaod('report', runs / 'tent', '--out', tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text().endswith('my notes')


def test_report_replaces_an_earlier_report_without_importing_torch(runs, tmp_path):
    ttaod('report', runs / 'frozen', '--out', tmp_path)
    program = 'import sys; from mmdet_ttaod.cli import main; sys.exit(main() or "torch" in sys.modules)'
    subprocess.run([sys.executable, '-c', program, 'report', runs / 'tent', '--out', tmp_path], check=True)
    assert (GAIN, 'tent', 'fog') in read_cells(tmp_path)


def test_invalid_work_directories_raise(runs, tmp_path):
    with pytest.raises(InputError, match='has no results.json'):
        ttaod('report', tmp_path)
    with pytest.raises(InputError, match='malformed'):
        ttaod('report', copy_run(runs / 'frozen', tmp_path / 'a', lambda results: results.pop('settings')))
    with pytest.raises(InputError, match='outside the run'):
        ttaod(
            'report',
            copy_run(
                runs / 'frozen', tmp_path / 'b', lambda results: results['domains']['fog'].update(folder='../a/fog')
            ),
        )
