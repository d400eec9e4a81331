"""A user's mmdet project in miniature: stock configs with small random models, their checkpoints and a COCO dataset."""

import stock
import tiny
import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope, MessageHub

CLASSES = ('disc', 'square')
RESNET = dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
FPN = dict(in_channels=[8, 16, 32, 64], out_channels=16)
FFN = dict(ffn_cfg=dict(feedforward_channels=32))
TRANSFORMER = dict(num_layers=1, layer_cfg=FFN)
RESIZE = dict(type='Resize', scale=(128, 96), keep_ratio=True)
# The config that mmdet ships, and the changes that make its model small.
ARCHITECTURES = {
    'faster-rcnn': (
        'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
        dict(
            backbone=RESNET,
            neck=FPN,
            rpn_head=dict(in_channels=16, feat_channels=16),
            roi_head=dict(
                bbox_roi_extractor=dict(out_channels=16),
                bbox_head=dict(in_channels=16, fc_out_channels=32, num_classes=2),
            ),
            train_cfg=dict(rpn_proposal=dict(max_per_img=20)),
            test_cfg=dict(rpn=dict(max_per_img=30), rcnn=dict(max_per_img=20)),
        ),
    ),
    'retinanet': (
        'retinanet/retinanet_r50_fpn_1x_coco.py',
        dict(
            backbone=RESNET,
            neck=FPN,
            bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1, num_classes=2),
            test_cfg=dict(nms_pre=50, max_per_img=20),
        ),
    ),
    'rtmdet': (
        'rtmdet/rtmdet_l_8xb32-300e_coco.py',
        dict(
            backbone=dict(deepen_factor=0.1, widen_factor=0.0625),
            neck=dict(in_channels=[16, 32, 64], out_channels=16, num_csp_blocks=1),
            bbox_head=dict(in_channels=16, feat_channels=16, num_classes=2),
            test_cfg=dict(max_per_img=20),
        ),
    ),
    'dino': (
        'dino/dino-4scale_r50_8xb2-12e_coco.py',
        dict(
            num_queries=15,
            backbone=RESNET,
            neck=dict(in_channels=[16, 32, 64]),
            encoder=TRANSFORMER,
            decoder=TRANSFORMER,
            bbox_head=dict(num_classes=2),
            dn_cfg=dict(group_cfg=dict(num_dn_queries=6)),
            test_cfg=dict(max_per_img=20),
        ),
    ),
    'grounding-dino': ('grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py', None),
    'mm-grounding-dino': (tiny.GDINO, None),
    'glip': (tiny.GLIP, None),
}


def write_project(directory, name, annotations):
    """Writes `config.py`, which has no `load_from`, and a training run's `epoch_1.pth`. Returns both paths."""
    directory.mkdir()
    architecture, model = ARCHITECTURES[name]
    model = model or tiny.overrides(
        architecture, tiny.write_bert(directory / 'bert', 768 if name == 'glip' else 32), layers=1
    )
    padding = [dict(type='Pad', size=(128, 128), pad_val=dict(img=(114, 114, 114)))] if name == 'rtmdet' else []
    meta_keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'text', 'custom_entities')
    pipeline = [
        dict(type='LoadImageFromFile'),
        RESIZE,
        *padding,
        dict(type='LoadAnnotations', with_bbox=True),
        dict(type='PackDetInputs', meta_keys=meta_keys),
    ]
    dataset = dict(
        _delete_=True,
        type='CocoDataset',
        ann_file=str(annotations),
        data_prefix=dict(img=str(annotations.parent / 'images')),
        metainfo=dict(classes=CLASSES),
        return_classes='language_model' in model,
        test_mode=True,
        pipeline=pipeline,
    )
    fields = dict(
        _base_=[f'mmdet::{architecture}'],
        model=model,
        load_from=None,
        test_dataloader=dict(batch_size=2, num_workers=0, persistent_workers=False, dataset=dataset),
        test_evaluator=dict(ann_file=str(annotations)),
    )
    config, checkpoint = directory / 'config.py', directory / 'epoch_1.pth'
    config.write_text(''.join(f'{field} = {value!r}\n' for field, value in fields.items()))

    with DefaultScope.overwrite_default_scope('mmdet'):
        net = MODELS.build(Config.fromfile(config).model).requires_grad_(False)
    stock.randomize_weights(net)
    if name == 'grounding-dino':  # Its logits have no scale, and would saturate.
        net.decoder.norm.weight.mul_(0.1)
        net.memory_trans_norm.weight.mul_(0.1)
    history = MessageHub('history')
    history.update_scalar('train/loss', 1.0)
    meta = dict(dataset_meta=dict(classes=CLASSES))
    torch.save(dict(state_dict=net.state_dict(), meta=meta, message_hub=history.state_dict()), checkpoint)
    return config, checkpoint
