"""Times the parts that `step.py` and `commands.py` leave out, each against its peer where it has one."""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import weights
from PIL import Image
from sides import get_class_names, measure_seconds
from skimage import data

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.structures.detections import Detections, Queries

COMMAND = [sys.executable, '-m', 'mmdet_ttaod']
_IMPORT_MMDET = 'import gc, mmdet_ttaod; gc.disable(); import mmdet.models, os; os._exit(0)'


@torch.no_grad()
def measure_median(function: Callable[[], Any], repeats: int = 3) -> float:
    """Returns the median seconds after a warm-up. A GPU gets eight times as many calls."""
    multiplier = 8 if torch.cuda.is_initialized() else 1
    for _ in range(multiplier):
        function()
    return median(measure_seconds(function) for _ in range(multiplier * repeats))


def measure_command(*arguments: Any) -> float:
    return measure_seconds(lambda: subprocess.run(list(map(str, arguments)), check=True, capture_output=True))


def build_predictor(name: str, precision: str = 'auto') -> Callable[[], list[Queries]]:
    """Returns a function that predicts 20 classes on one resized photo, on the CPU."""
    settings = dict(checkpoint=weights.get_checkpoint()) if name == 'mm-gdino-t' else {}
    classes = get_class_names(80)[:20]
    detector = AdaptiveDetector(classes, name, 'frozen', device='cpu', precision=precision, **settings).detector
    return partial(detector, [View([detector.resize])(data.coffee())])


def measure_owlvit(options: argparse.Namespace) -> None:
    """One prediction, from a PIL image to boxes, against transformers' processor, model and post-processing."""
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    name, photo = 'google/owlvit-base-patch32', Image.fromarray(data.coffee())
    processor, model = OwlViTProcessor.from_pretrained(name), OwlViTForObjectDetection.from_pretrained(name)
    model.to(options.device)

    def predict_with_transformers(classes: list[str]) -> None:
        texts = [f'a photo of a {text}' for text in classes]
        outputs = model(**processor(text=[texts], images=photo, return_tensors='pt').to(options.device))
        processor.image_processor.post_process_object_detection(outputs, 0.1, [photo.size[::-1]])

    for classes in map(get_class_names, (1, 20, 80)):
        peer = measure_median(partial(predict_with_transformers, classes))
        ours = measure_median(partial(AdaptiveDetector(classes, 'owlvit-b32', 'frozen', device=options.device), photo))
        print(f'OWL-ViT, {len(classes)} classes: transformers {peer:.3g} s, ours {ours:.3g} s, {peer / ours:.2f}x')


def measure_int8(options: argparse.Namespace) -> None:
    """One prediction in fp32 and in int8."""
    for name in options.detectors:
        fp32, int8 = (measure_median(build_predictor(name, precision)) for precision in ('fp32', 'int8'))
        print(f'{name}: fp32 {fp32:.3g} s, int8 {int8:.3g} s, {fp32 / int8:.2f}x')


def measure_runtimes(options: argparse.Namespace) -> None:
    """The exported OWL-ViT in ONNX Runtime and, if installed, OpenVINO, with ONNX Runtime's dynamic quantization."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    from mmdet_ttaod.apis.export import export_onnx

    inputs = dict(image=np.array(Image.fromarray(data.coffee()).resize((768, 768))).transpose(2, 0, 1)[None].copy())
    with tempfile.TemporaryDirectory() as directory:
        paths = {precision: f'{directory}/{precision}.onnx' for precision in ('fp32', 'int8')}
        export_onnx(get_class_names(20), paths['fp32'], detector='owlvit-b32')
        quantize_dynamic(paths['fp32'], paths['int8'], ['MatMul'], per_channel=True, reduce_range=True)
        for precision, path in paths.items():
            times = {'ours': measure_median(build_predictor('owlvit-b32', precision))}
            times['ONNX Runtime'] = measure_median(partial(onnxruntime.InferenceSession(path).run, None, inputs))
            if find_spec('openvino'):
                import openvino

                model = openvino.Core().compile_model(path, 'CPU', dict(INFERENCE_PRECISION_HINT='f32'))
                times['OpenVINO'] = measure_median(partial(model, inputs))
            print(f'OWL-ViT, {precision}:', ', '.join(f'{name} {seconds:.3g} s' for name, seconds in times.items()))


def measure_contention(options: argparse.Namespace) -> None:
    """One prediction alone, and while another process uses one core. Set GOMP_SPINCOUNT=1000 as `ttaod` does."""
    for name in options.detectors:
        predict = build_predictor(name)
        alone = measure_median(predict, 2)
        with subprocess.Popen([sys.executable, '-c', 'while True: pass']) as process:
            try:
                contended = measure_median(predict, 2)
            finally:
                process.kill()
        print(f'{name}: alone {alone:.3g} s, with a busy process {contended:.3g} s, {contended / alone:.2f}x')


def measure_memory(options: argparse.Namespace) -> None:
    """DINOv2-small on four confident boxes per image, with full queues, against encoding each crop twice in fp32.

    The queues hold the best of 4,000 instances. The weak view moves each box slightly.
    """
    from transformers import Dinov2Model

    from mmdet_ttaod.models.components.memory.crops import CropCache
    from mmdet_ttaod.models.components.memory.instance_memory import Instance

    settings = dict(device=options.device, model=dict(memory=dict(encoder=dict(size=224))))
    components = AdaptiveDetector(get_class_names(20), 'owlvit-b32', 'ttaod', **settings).adapter.components
    memory, photo = components['memory'], data.coffee()
    reference = Dinov2Model.from_pretrained('facebook/dinov2-small').to(options.device)
    torch.manual_seed(0)
    stored_scores = (0.3 + 0.7 * torch.rand(4000)).tolist()
    memory.add_instances(
        Instance(index % 20, score, torch.zeros(1, 1, 3), torch.rand(384)) for index, score in enumerate(stored_scores)
    )
    boxes = torch.rand(8, 4, 4) / 2 + torch.tensor([0, 0, 0.5, 0.5])
    stream = [Detections(rows, torch.randint(20, (4,)), 0.3 + 0.7 * torch.rand(4)) for rows in boxes]

    def encode_twice() -> None:
        cache = CropCache(photo, memory.encoder)
        for detections in stream * 2:
            crops = np.array([Image.fromarray(cache.copy_pixels(box)).resize((224, 224)) for box in detections.boxes])
            reference(torch.from_numpy(crops).to(options.device).permute(0, 3, 1, 2) / 255).pooler_output.cpu()

    def encode_with_cache() -> None:
        for detections in stream:
            cache = CropCache(photo, memory.encoder)
            scores = torch.eye(20)[detections.labels] * detections.scores[:, None]
            components['enhancement'].enhance_scores(Queries(detections.boxes, scores, scores), cache)
            pseudo_labels = Detections(detections.boxes * 0.99, detections.labels, detections.scores)
            memory.select_top_instances([cache], [pseudo_labels])

    peer, ours = (measure_median(function, 1) / len(stream) for function in (encode_twice, encode_with_cache))
    print(f'Instance memory, per image: twice in fp32 {peer:.3g} s, ours {ours:.3g} s, {peer / ours:.2f}x')


def measure_startup(options: argparse.Namespace) -> None:
    """`ttaod run` on one image, from process start to exit, against `import torch`."""
    baseline = median(measure_command(sys.executable, '-c', 'import torch') for _ in range(3))
    print(f'import torch: {baseline:.2f} s; ttaod --help: {measure_command(*COMMAND, "--help"):.2f} s')
    seconds = median(measure_command(sys.executable, '-c', _IMPORT_MMDET) for _ in range(3))
    print(f'import mmdet.models, which every run needs: {seconds:.1f} s, {seconds / baseline:.1f}x')
    for name in options.detectors:
        flags = ['--checkpoint', weights.get_checkpoint()] if name == 'mm-gdino-t' else []
        with tempfile.TemporaryDirectory() as directory:
            photo = Path(directory, 'photo.jpg')
            Image.fromarray(data.coffee()).resize((640, 480)).save(photo)
            flags += ['--detector', name, '--classes', 'cup', 'spoon', '--work-dir', Path(directory, 'output')]
            seconds = measure_command(*COMMAND, 'run', photo, *flags)
        print(f'ttaod run, {name}: {seconds:.1f} s, {seconds / baseline:.1f}x')


@torch.no_grad()
def measure_drift(options: argparse.Namespace) -> None:
    """How far bf16 moves each class's ten best scores. Slow without bf16 hardware."""
    for name in options.detectors:
        fp32, bf16 = (build_predictor(name, precision)()[0].scores.topk(10, 0)[0] for precision in ('fp32', 'bf16'))
        errors = (fp32 - bf16).abs()
        print(f'{name}: mean score {fp32.mean():.4f}, mean error {errors.mean():.5f}, maximum {errors.max():.4f}')


def measure_scoring(options: argparse.Namespace) -> None:
    """Scoring 5,000 images with 300 predictions each, and writing those predictions."""
    from mmdet_ttaod.evaluation.coco_results import write_results
    from mmdet_ttaod.evaluation.scores import compute_table_scores

    random = np.random.default_rng(0)

    def create_table(scores: np.ndarray) -> np.ndarray:
        count = len(scores)
        image_indices = np.arange(count) * 5000 // count
        return np.c_[image_indices, random.random((count, 4)) * 200, scores, random.integers(80, size=count)]

    ground_truth, predictions = create_table(np.zeros(36_000)), create_table(random.random(5000 * 300))
    scoring = measure_seconds(
        partial(compute_table_scores, ground_truth, predictions, get_class_names(80), range(5000))
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, 'predictions.json')
        writing = measure_seconds(partial(write_results, path, predictions, range(5000), range(80)))
    print(f'Scoring 5,000 x 300 boxes: {scoring:.1f} s, and {writing:.1f} s to write them')


def measure_merging(options: argparse.Namespace) -> None:
    """`ttaod abme merge` on 19 copies of `--task`, each with its own id."""
    from mmdet_ttaod.models.editing.task_file import TensorFile, write_edit_file
    from mmdet_ttaod.utils.storage import TASK_KIND

    task = TensorFile(options.task, TASK_KIND)
    tensors = {name: task.get(*name.split('/')) for name in task.names}
    with tempfile.TemporaryDirectory() as directory:
        paths = [f'{directory}/{index}.task' for index in range(19)]
        for path in paths:
            write_edit_file(path, TASK_KIND, task.base, dict(task.description, id=path), tensors)
        seconds = measure_command(*COMMAND, 'abme', 'merge', *paths, '--out', f'{directory}/merged.safetensors')
    print(f'Merging 19 tasks: {seconds:.0f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f} GB')


PARTS = dict(
    owlvit=measure_owlvit,
    int8=measure_int8,
    runtimes=measure_runtimes,
    contention=measure_contention,
    memory=measure_memory,
    startup=measure_startup,
    drift=measure_drift,
    scoring=measure_scoring,
    merging=measure_merging,
)


def main() -> None:
    detectors = ['owlvit-b32', 'detr-r50', 'mm-gdino-t']
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('parts', nargs='+', choices=PARTS)
    parser.add_argument('--detectors', nargs='+', choices=detectors, default=detectors)
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu', help='for owlvit and memory')
    parser.add_argument('--task', help='a task file, for merging')
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == '__main__':
    main()
