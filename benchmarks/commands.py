"""Times whole `ttaod test` runs, and the same images through a peer. Each row runs in its own process.

    python benchmarks/commands.py --data coco/annotations/instances_val2017.json --detector owlvit-b32 --limit 100

A run is timed from its first detector pass until it has written its scores. `outside` is the main thread's time per
image outside the detector's forward and backward passes. The row `detector` is the upper bound: one image of the
median size, already resized, predicted repeatedly. The row `peer` is transformers for OWL-ViT and stock mmdet for
Grounding DINO, in fp32. Other arguments are passed on to `ttaod test`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import weights
from PIL import Image
from sides import measure_seconds

ROWS = ['detector', 'peer', 'frozen', 'auto', 'ttaod']


def get_checkpoint(detector: str) -> str | None:
    """Grounding DINO is timed with random weights, and other detectors with their official ones."""
    return str(weights.get_checkpoint()) if detector == 'mm-gdino-t' else None


def load_data(options: argparse.Namespace) -> tuple[list[Path], list[str]]:
    """Returns the image paths and the class names."""
    from mmdet_ttaod.datasets.labelled_source import load_labelled_data

    data, vocabulary = load_labelled_data(dict(path=options.data), limit=options.limit)
    return [image.file.path for image in data.images], list(vocabulary.texts)


def measure_method(options: argparse.Namespace, test_arguments: list[str]) -> dict[str, float]:
    from mmdet_ttaod.cli import main
    from mmdet_ttaod.models.detectors.base import BaseDetectorWrapper

    start_times: list[float] = []
    durations: list[float] = []

    def time_calls(owner: type, name: str) -> None:
        method = getattr(owner, name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            results = []
            start_times.append(time.perf_counter())
            durations.append(measure_seconds(lambda: results.append(method(*args, **kwargs))))
            return results[0]

        setattr(owner, name, call_timed)

    time_calls(BaseDetectorWrapper, 'predict_queries')
    time_calls(BaseDetectorWrapper, 'compute_target_losses')
    time_calls(torch.Tensor, 'backward')
    flags = dict(data=options.data, detector=options.detector, checkpoint=get_checkpoint(options.detector))
    flags |= dict(method=options.row, limit=options.limit, device=options.device, precision=options.precision)
    arguments = [f'--{name}={value}' for name, value in flags.items() if value is not None]
    with tempfile.TemporaryDirectory() as work_directory:
        main(['test', 'ttaod/own_data.py', '--work-dir', work_directory, *arguments, *test_arguments])
        seconds = time.perf_counter() - start_times[0]
    image_count = len(load_data(options)[0])
    return dict(images_per_s=image_count / seconds, outside_ms=1000 * (seconds - sum(durations)) / image_count)


def measure_detector(options: argparse.Namespace) -> dict[str, float]:
    import numpy as np

    from mmdet_ttaod import AdaptiveDetector
    from mmdet_ttaod.datasets.transforms.views import View

    paths, classes = load_data(options)
    settings = dict(checkpoint=get_checkpoint(options.detector), device=options.device, precision=options.precision)
    detector = AdaptiveDetector(classes, options.detector, 'frozen', **settings).detector
    detector.set_classes(classes)
    views = [View([detector.resize])(np.array(Image.open(path).convert('RGB'))) for path in paths[:101]]
    view = sorted(views, key=torch.numel)[len(views) // 2]
    repeats = 100 if detector.device.type == 'cuda' else 5
    return measure_rate(lambda image: detector.select_detections(detector([image])[0]).to('cpu'), [view] * repeats)


def measure_peer(options: argparse.Namespace) -> dict[str, float]:
    paths, classes = load_data(options)
    if options.detector == 'owlvit-b32':
        from transformers import OwlViTForObjectDetection, OwlViTProcessor

        processor = OwlViTProcessor.from_pretrained('google/owlvit-base-patch32')
        model = OwlViTForObjectDetection.from_pretrained('google/owlvit-base-patch32').to(options.device)

        def predict(path: Path) -> None:
            image, texts = Image.open(path).convert('RGB'), [f'a photo of a {name}' for name in classes]
            outputs = model(**processor(text=[texts], images=image, return_tensors='pt').to(options.device))
            processor.image_processor.post_process_object_detection(outputs, 0.1, [image.size[::-1]])
    else:
        import mmcv
        import stock

        model = weights.build_stock_model(options.detector)
        model.load_state_dict(torch.load(weights.get_checkpoint(options.detector), mmap=True)['state_dict'])
        model.to(options.device)

        def predict(path: Path) -> None:
            image = mmcv.imrescale(mmcv.imread(path, channel_order='rgb'), (1333, 800))
            model.predict(*stock.prepare_batch(model, [torch.from_numpy(image).permute(2, 0, 1)], classes))

    return measure_rate(predict, paths[: options.peer_limit])


@torch.no_grad()
def measure_rate(predict: Callable[[Any], Any], inputs: list[Any]) -> dict[str, float]:
    for image in inputs[: 5 if torch.cuda.is_initialized() else 1]:
        predict(image)
    return dict(images_per_s=len(inputs) / measure_seconds(lambda: [predict(image) for image in inputs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--data', required=True, help='a labelled data set')
    parser.add_argument('--detector', choices=['mm-gdino-t', 'owlvit-b32'], default='mm-gdino-t')
    parser.add_argument('--rows', nargs='+', choices=ROWS, default=ROWS)
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--precision', default='auto')
    parser.add_argument('--limit', type=int, help='the number of images')
    parser.add_argument('--peer-limit', type=int, default=50, help='the most images for the peer')
    parser.add_argument('--row', choices=ROWS, help=argparse.SUPPRESS)  # set in the child processes
    options, test_arguments = parser.parse_known_args()
    if options.row:
        measure = dict(detector=measure_detector, peer=measure_peer).get(options.row)
        print(json.dumps(measure(options) if measure else measure_method(options, test_arguments)))
        return
    for row in options.rows:
        process = subprocess.run([sys.executable, *sys.argv, '--row', row], capture_output=True, text=True)
        if process.returncode:
            sys.exit(f'The row {row} failed:\n{process.stderr[-2000:]}')
        result = json.loads(process.stdout.splitlines()[-1])
        outside = f'   outside {result["outside_ms"]:.1f} ms' if 'outside_ms' in result else ''
        print(f'{row:9} {result["images_per_s"]:7.2f} images/s{outside}', flush=True)


if __name__ == '__main__':
    main()
