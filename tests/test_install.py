"""A wheel built from a git URL runs the main job outside the checkout, with its own configs."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest
from helpers import ROOT


@pytest.mark.skipif('CI' not in os.environ, reason='pip fetches its build tools; set CI to run this')
def test_git_url_installs_and_runs(owl, shapes, tmp_path):
    source, site = tmp_path / 'source', tmp_path / 'site'
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns('.*', 'build', '*.egg-info', 'data', 'work_dirs'))
    identity = ('-c', 'user.name=test', '-c', 'user.email=test@example.com')
    for step in (['init', '-q'], ['add', '.'], [*identity, 'commit', '-qm', 'Copy']):
        subprocess.run(['git', *step], cwd=source, check=True)
    subprocess.run(
        [sys.executable, '-m', 'pip', 'install', '-q', '--no-deps', '--target', site, f'git+{source.as_uri()}'],
        check=True,
    )

    # pip would write these over an installed fork, whose distributions have other names.
    (distribution,) = distributions(path=[str(site)])
    assert not [line for line in distribution.requires if line.startswith('mm') and 'extra ==' not in line]

    def run_python(*arguments):
        environment = dict(os.environ, PYTHONPATH=str(site))
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, check=True, capture_output=True, text=True
        ).stdout

    assert run_python('-c', 'import mmdet_ttaod; print(mmdet_ttaod.config_path("ttaod"))').startswith(str(site))
    run_python(
        site / 'mmdet_ttaod/.mim/tools/test.py',
        'ttaod/pascal_c.py',
        '--detector',
        owl,
        '--data',
        shapes,
        '--corruption',
        'fog',
    )
    run_python(site / 'bin/ttaod', 'report', 'work_dirs/pascal_c')
    assert json.loads((tmp_path / 'work_dirs/pascal_c/results.json').read_text())['domains']['fog']['images'] == 7
    assert (tmp_path / 'work_dirs/pascal_c/report.html').exists()
