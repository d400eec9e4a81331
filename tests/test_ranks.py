"""Two gloo processes, started by `tools/dist_test.sh`."""

import os
import socket
import subprocess
import sys
from collections import Counter

import torch
from command_helpers import CPU_FLAGS, read_json, write_config
from helpers import ROOT, predictions, run_test, write_shapes
from safetensors.torch import load_file
from torch.testing import assert_close


def launch_ranks(work_dir, detector, data, *flags, **fields):
    """Returns the exit status."""
    with socket.socket() as unused:
        unused.bind(('127.0.0.1', 0))
        port = unused.getsockname()[1]
    config = write_config(work_dir.with_suffix('.py'), **fields)
    arguments = ['--detector', detector, '--method', 'ttaod', '--data', data, '--work-dir', work_dir, *CPU_FLAGS]
    environment = dict(os.environ, PORT=str(port), PYTHON=sys.executable, PYTHONPATH=str(ROOT / 'tests'))
    environment.update(OMP_NUM_THREADS='1', GLOO_SOCKET_IFNAME='lo' if sys.platform == 'linux' else 'lo0')
    command = ['bash', ROOT / 'tools/dist_test.sh', config, '2', *arguments, *flags]
    return subprocess.run(command, env=environment, timeout=300).returncode


def test_spread_domains_equal_a_single_process(gdino, shapes, tmp_path):
    domains, evaluator = ('fog', 'snow', 'contrast'), dict(type='BoxCountMetric')
    assert launch_ranks(tmp_path / 'two', gdino, shapes, '--corruption', *domains, test_evaluator=evaluator) == 0
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in each rank: the thread count decides how sums are rounded
    try:
        run_test(tmp_path / 'one', gdino, shapes, '--corruption', *domains)
    finally:
        torch.set_num_threads(thread_count)
    for domain in domains:
        assert predictions(tmp_path / 'one', domain) == predictions(tmp_path / 'two', domain)
        assert read_json(tmp_path / 'two/results.json')['domains'][domain]['metrics']['count/predictions'] == 7 * 20


def test_shared_stream_keeps_the_ranks_equal(gdino, tmp_path):
    data = write_shapes(tmp_path / 'data', range(9))  # The last step has one image, and none for rank 1.
    flags = ('--ranks', 'share', '--cfg-options', 'model.hallucination=None')
    assert launch_ranks(tmp_path / 'run', gdino, data, *flags, custom_hooks=[dict(type='RankProbeHook')]) == 0
    first, second = (load_file(tmp_path / f'run/rank{rank}.state') for rank in (0, 1))
    assert any('memory' in name for name in first)
    assert_close(first, second, atol=0, rtol=0)
    assert Counter(entry['image_id'] for entry in predictions(tmp_path / 'run')) == dict.fromkeys(range(100, 109), 20)
    adaptation = read_json(tmp_path / 'run/results.json')['domains']['clean']['adaptation']
    assert (adaptation['images'], adaptation['steps']) == (9, 3)


def test_failed_rank_ends_the_run(owl, shapes, tmp_path):
    hooks = [dict(type='RankProbeHook', should_exit=True)]
    assert launch_ranks(tmp_path / 'run', owl, shapes, '--ranks', 'share', custom_hooks=hooks) != 0
    assert (tmp_path / 'run/settings.json').exists() and not (tmp_path / 'run/results.json').exists()
