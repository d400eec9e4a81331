"""Writes a detector as an ONNX model, and compares that model with the detector in ONNX Runtime."""

import json
import warnings
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from ...structures.detections import Prompts
from ...utils.errors import require
from ...utils.storage import write_atomically
from ...version import __version__
from .export_graphs import GRAPH_CLASSES
from .open_vocabulary import OpenVocabularyDetector

TOLERANCE = 1e-3
_PRODUCER = 'mmdet_ttaod'
_OPSET = 17
_TRACE_SIZE = (320, 352)  # enough image tokens for 900 queries
# The tracing exporter is the only one that both torch 2.1 and current releases have, and no longer the default.
_USE_TRACER: dict[str, Any] = dict(dynamo=False) if torch.__version__ >= (2, 5) else {}  # type: ignore[operator]


def is_exported_model(path: Path) -> bool:
    try:
        return onnx.load(path, 'protobuf', load_external_data=False).producer_name == _PRODUCER
    except DecodeError:
        return False


@torch.no_grad()
def write_onnx(
    detector: OpenVocabularyDetector, prompts: Prompts, image: Tensor, path: Path, metadata: Mapping[str, Any]
) -> Tensor:
    """Exports `detector`, which cannot be used afterwards.

    Args:
        detector: On the CPU, in fp32, with its classes set.
        prompts: The learned prompts to build in.
        image: A (3, H, W) uint8 RGB input on which to compare the exported model with `detector`.
        path: The output file. It is written only if most queries agree within `TOLERANCE`.
        metadata: Stored in the model's `metadata_props`, each value as JSON.

    Returns:
        Each query's largest absolute difference in a score or a normalized box coordinate, (Q,).
    """
    with detector.use_prompts(**prompts._asdict()):
        (expected,) = detector.predict_queries([image])
    graph = GRAPH_CLASSES[type(detector)](detector, prompts)
    example, buffer = image[None], BytesIO()
    if graph.has_dynamic_size:  # A size other than that of `image` also shows that the graph has no constant size.
        example = torch.zeros(1, 3, *_TRACE_SIZE, dtype=torch.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # The tracer warns about every shape assertion.
        torch.onnx.export(
            graph,
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=['image'],
            output_names=['boxes', 'scores'],
            opset_version=_OPSET,
            dynamic_axes={'image': {2: 'height', 3: 'width'}} if graph.has_dynamic_size else None,
            **_USE_TRACER,
        )
    model = onnx.load_from_string(buffer.getvalue())
    model.producer_name, model.producer_version = _PRODUCER, __version__
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    for output, tensor in zip(model.graph.output, expected[:2], strict=True):  # The tracer leaves these symbolic.
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, (1, *tensor.shape)))
    content = model.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=['CPUExecutionProvider'])
    boxes, scores = (torch.from_numpy(output[0]) for output in session.run(None, {'image': image[None].numpy()}))
    differences = torch.cat([boxes - expected.boxes, scores - expected.scores], 1).abs().amax(1)
    # Grounding DINO pairs proposals with queries by rank, so rounding can swap two nearly tied ones.
    require(
        differences.median() <= TOLERANCE,
        f'{path} was not written: in ONNX Runtime, the outputs differ from those of {detector.name} by a median of '
        f'{differences.median():.1e}, and the tolerance is {TOLERANCE}.',
    )
    with write_atomically(path) as scratch:
        scratch.write_bytes(content)
    return differences
