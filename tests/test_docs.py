"""Runs the manual's examples, with a small detector in place of the default one."""

import re
import runpy
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from command_helpers import write_video
from helpers import ROOT, config, draw_shape_images, ttaod, write_shapes
from PIL import Image
from stream_servers import serve_stream

from mmdet_ttaod.cli import build_parser
from mmdet_ttaod.engine import config as engine_config
from mmdet_ttaod.engine.hooks.progress import StreamProgressHook

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def parse_commands(text):
    """The arguments of each `ttaod` command in `text`."""
    pattern = r'^(?:tools/venv.sh )?(ttaod|python tools/test.py) (.*)'
    lines = re.findall(pattern, text.replace('\\\n', ' '), re.MULTILINE)
    return [(['test'] if 'tools' in program else []) + shlex.split(rest, comments=True) for program, rest in lines]


def interrupt_live_stream(hook, runner, stream, step):
    if stream.is_endless:
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def example_files(owl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine_config, 'resolve_detector_name', lambda cfg: owl)
    monkeypatch.setattr('mmdet_ttaod.apis.editing.check_stored_detector_name', lambda name, source: owl)
    monkeypatch.setattr(StreamProgressHook, 'after_step', interrupt_live_stream)
    Path('photos').mkdir()
    for name, image in zip('abc', draw_shape_images(3), strict=True):
        Image.fromarray(image).save(f'photos/{name}.jpg')
    shutil.copytree('photos', 'generic')
    for name, seeds in (('fish', range(8)), ('cells', range(8, 11))):
        write_shapes(Path(name), seeds)
    for name in ('morning.mp4', 'evening.mp4'):
        write_video(Path(name), draw_shape_images(3))


@pytest.mark.parametrize('page', ['own-data', 'architecture', 'configs', 'editing', 'fit'])
def test_examples_run(page, example_files):
    text = (ROOT / f'docs/{page}.md').read_text().replace('(768, 768)', '(64, 64)')  # the small detector's input size
    with serve_stream('rtsp') as server:
        blocks = re.findall(r'```(bash|python)\n(.*?)```', re.sub(r'rtsp://\S+', server.url, text), re.DOTALL)
        assert blocks
        for language, block in blocks:
            for command in parse_commands(block) if language == 'bash' else ():
                if command[0] == 'export':
                    pytest.importorskip('onnx')
                ttaod(*command)
            if language == 'python':
                file_name = re.match(r'# (\w+\.py)\n', block)
                path = Path(file_name[1] if file_name else 'example.py')
                path.write_text(block)
                if '_base_' not in block:
                    runpy.run_path(str(path))
                elif '/methods/' not in block:  # The command that follows a method file runs it.
                    assert engine_config.resolve_adapter_config(config(path)).detector


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    text = page.read_text()
    for command in parse_commands(text):
        build_parser().parse_args(command)
    for target, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r'^#+ (.*)', linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings]
