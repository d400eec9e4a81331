"""`ttaod export`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from . import flags

_COMPONENT_DESCRIPTIONS = {
    'correction': 'image filters, chosen for each image',
    'memory': 'the instance memory, which rescores boxes with DINOv2',
}


def add_parser(commands: Any) -> None:
    parser = flags.add_command(commands, 'export', run, 'write OWL-ViT or Grounding DINO as an ONNX model')
    flags.add_classes(parser, required=True)
    parser.add_argument('--out', type=Path, required=True, metavar='MODEL.onnx', help='the file to write')
    flags.add_checkpoint(parser)
    parser.add_argument(
        '--state', type=Path, metavar='FILE', help='build in the learned prompts and weights of this state'
    )
    flags.add_field(
        parser, '--detector', 'detector', "a detector's name or config; default: the state's or the checkpoint's"
    )
    parser.add_argument('--config', default='ttaod/own_data.py', help='the config to start from')
    flags.add_overrides(parser)


def run(options: Namespace) -> None:
    from ..apis.export import export_onnx

    cfg = flags.resolve_config(options, options.config)
    result = export_onnx(cfg.data.classes, options.out, prompts=cfg.data.prompts, state=options.state, config=cfg)
    print(f'Wrote {options.out}.')
    if options.state:
        print(f'Built in from {options.state}: {", ".join(result.exported_components) or "nothing"}.')
    for name in result.omitted_components:
        description = _COMPONENT_DESCRIPTIONS.get(name, 'a component that runs outside the detector')
        print(f'Cannot be exported: {name} ({description}). The model predicts without it.')
    differences = result.differences
    print(
        f'On a test photo, the scores and boxes of {len(differences)} queries differ in ONNX Runtime by a median of '
        f'{differences.median():.0e}, and by at most {differences.max():.0e}.'
    )
