"""Flags that commands share. Each is shorthand for the config field that is its `dest`."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

_FIELD = 'field:'


def add_field(parser: ArgumentParser, flag: str, name: str, help: str, **options: Any) -> Action:
    if options.get('action') != 'store_true':
        options.setdefault('metavar', flag.lstrip('-').upper().replace('-', '_'))
    return parser.add_argument(flag, dest=_FIELD + name, default=None, help=help, **options)


def add_command(commands: Any, name: str, run: Callable[[Namespace], None], help: str) -> ArgumentParser:
    parser = commands.add_parser(name, help=help, description=help[0].upper() + help[1:] + '.')
    parser.set_defaults(run=run)
    return parser


def parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition('=')
    if not equals:
        raise ArgumentTypeError(f'expected NAME=VALUE, not {text!r}')
    return name, value


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        type=parse_pair,
        metavar='KEY=VALUE',
        help='set any config field, as in mmdet',
    )


def add_detector(parser: ArgumentParser) -> None:
    names = 'mm-gdino-t (the default), gdino-t, gdino-b, gdino-b-coco, glip-t, owlvit-b32, detr-r50, faster-rcnn-r50'
    add_field(parser, '--detector', 'detector', f'{names}, or the path of a detector file or mmdet config')
    add_field(parser, '--device', 'device', 'auto, cpu, cuda or cuda:N')
    add_field(parser, '--precision', 'precision', 'auto (bf16 where it is faster), fp32, bf16 or int8 (CPU only)')
    add_overrides(parser)


def add_method(parser: ArgumentParser) -> None:
    add_field(
        parser,
        '--method',
        'method',
        'auto, ttaod, ttaod-skip, mean-teacher, tent, frozen, bn, t3a, shot, stfar, cttaod, cttaod-skip, '
        'or a method config of your own',
    )
    add_field(
        parser,
        '--source-images',
        'source_images',
        "images like the detector's training set, for stfar, cttaod and cttaod-skip",
        metavar='DIR',
    )
    add_field(parser, '--batch-size', 'model.batch_size', 'images for each step', type=int, metavar='N')


def add_classes(parser: ArgumentParser, required: bool = False) -> None:
    several: dict[str, Any] = dict(nargs='+', action='extend')
    add_field(parser, '--classes', 'data.classes', 'the class names', metavar='NAME', required=required, **several)
    add_field(
        parser,
        '--prompt',
        'data.prompts',
        'the text that stands for a class',
        type=parse_pair,
        metavar='NAME=TEXT',
        **several,
    )


def add_data(parser: ArgumentParser) -> None:
    add_field(
        parser,
        '--data',
        'data.path',
        'a COCO JSON, a YOLO data.yaml, or a COCO, Roboflow, VOC, YOLO or CVAT directory',
        metavar='PATH',
    )
    add_field(parser, '--images', 'data.images', 'the image directory, if the labels do not locate it', metavar='DIR')
    add_field(parser, '--split', 'data.split', 'such as train, valid or test', metavar='NAME')


def add_corruptions(parser: ArgumentParser) -> None:
    add_field(
        parser,
        '--corruption',
        'corruption',
        'names, or none, all (the 15) or validation (4 more)',
        nargs='+',
        metavar='NAME',
    )
    add_field(parser, '--severity', 'severity', '1 to 5', type=int, nargs='+', metavar='N')
    add_field(parser, '--limit', 'limit', 'only the first N images', type=int, metavar='N')


def resolve_config(options: Namespace, config: str) -> Any:
    """The config with `--cfg-options` and the other flags applied."""
    from mmengine import DictAction

    from ..utils.config import read_config

    cfg = read_config(config)
    cfg.merge_from_dict({key: DictAction._parse_iterable(value) for key, value in options.cfg_options or ()})
    fields = {
        dest.removeprefix(_FIELD): value
        for dest, value in vars(options).items()
        if dest.startswith(_FIELD) and value is not None
    }
    if 'runner_type' not in cfg and 'type' in cfg.get('model', {}):
        from ..engine.stock_config import extend_stock_config

        cfg = extend_stock_config(cfg)
        if 'detector' in fields:
            del cfg.model['detector']
    if 'data.path' in fields and 'type' in cfg.get('test_dataloader', {}).get('dataset', {}):
        cfg.test_dataloader.dataset, cfg.test_evaluator = {}, {}  # They belong to the data that the flag replaces.
    for name, value in fields.items():
        if name == 'data.prompts':
            value = dict(value)
        elif name in ('seed', 'severity') and isinstance(value, list) and len(value) == 1:
            value = value[0]
        cfg.merge_from_dict({name: value})
    return cfg


def add_checkpoint(parser: ArgumentParser) -> None:
    add_field(parser, '--checkpoint', 'load_from', 'other weights: a file, directory, URL or Hugging Face repository')
