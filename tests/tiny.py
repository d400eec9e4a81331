"""Small detectors of the real architectures, with random weights and their own tokenizers."""

import json
import string

import torch

GDINO = 'mm_grounding_dino/grounding_dino_swin-t_pretrain_obj365.py'
GDINO_ORIGINAL = 'grounding_dino/grounding_dino_swin-t_pretrain_obj365_goldg_cap4m.py'
GLIP = 'glip/glip_atss_swin-t_fpn_dyhead_16xb2_ms-2x_funtune_coco.py'
WORDS = ['disc', 'square', 'cat', 'dog', 'traffic', 'light']


def write_bert(directory, width=32):
    from transformers import BertConfig, BertModel

    characters = string.ascii_lowercase + string.digits
    # transformers' Grounding DINO knows the separators by their ids in the real vocabulary.
    special = {0: '[PAD]', 100: '[UNK]', 101: '[CLS]', 102: '[SEP]', 103: '[MASK]', 1012: '.', 1029: '?'}
    tokens = [special.get(index, f'[unused{index}]') for index in range(1030)]
    tokens += ['-', *WORDS, *characters, *(f'##{c}' for c in characters)]
    config = BertConfig(
        vocab_size=len(tokens), hidden_size=width, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48
    )
    BertModel(config).save_pretrained(directory)
    (directory / 'vocab.txt').write_text('\n'.join(tokens) + '\n')
    return str(directory)


def overrides(architecture, bert, layers=2, queries=12):
    backbone = dict(embed_dims=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 2, 4], window_size=4, drop_path_rate=0.1)
    shared = dict(backbone=backbone, neck=dict(in_channels=[32, 64, 128]), language_model=dict(name=bert))
    if architecture == GLIP:
        return dict(
            shared, bbox_head=dict(num_dyhead_blocks=2, lang_model_name=bert), test_cfg=dict(nms_pre=40, max_per_img=20)
        )
    ffn = dict(ffn_cfg=dict(feedforward_channels=48))
    return dict(
        shared,
        num_queries=queries,
        encoder=dict(
            num_layers=layers, num_cp=0, layer_cfg=ffn, text_layer_cfg=ffn, fusion_layer_cfg=dict(embed_dim=64)
        ),
        decoder=dict(num_layers=layers, layer_cfg=ffn),
        dn_cfg=dict(group_cfg=dict(num_dn_queries=6)),
        test_cfg=dict(max_per_img=20),
    )


def write_owlvit(directory):
    from transformers import OwlViTConfig, OwlViTForObjectDetection

    characters = [chr(code) for code in range(33, 127)]
    tokens = [*characters, *(f'{c}</w>' for c in characters), '<|startoftext|>', '<|endoftext|>']
    small = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    text = dict(
        small,
        vocab_size=len(tokens),
        max_position_embeddings=40,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
    )
    config = OwlViTConfig(text_config=text, vision_config=dict(small, image_size=64, patch_size=16), projection_dim=32)
    torch.manual_seed(0)
    model = OwlViTForObjectDetection(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.3 if 'embedding.' in name and 'patch' not in name else weight[0].numel() ** -0.5)
    model.class_head.logit_scale.bias.fill_(3)
    model.class_head.logit_shift.weight.mul_(0.1)
    model.class_head.logit_shift.bias.fill_(-0.3)
    model.save_pretrained(directory)
    special = dict(bos_token=tokens[-2], eos_token=tokens[-1], unk_token=tokens[-1], pad_token='!')
    (directory / 'vocab.json').write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (directory / 'merges.txt').write_text('#version: 0.2\n')
    for name in ('tokenizer_config.json', 'special_tokens_map.json'):
        (directory / name).write_text(json.dumps(special))
    return str(directory)


def write_dinov2(directory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28, initializer_range=0.2
    )
    Dinov2Model(config).save_pretrained(directory)
    return str(directory)


def write_detector_file(path, base, detector, dinov2, threshold):
    """A detector config of one's own, with views and thresholds to suit 64-pixel images."""
    square = base == 'owlvit-b32'
    resize = dict(type='ResizeView', short_side=64, long_side=None if square else 96, multiple=16 if square else 1)
    training = dict(
        batch_size=2,
        teacher=dict(momentum=0.5),
        pseudo_labels=dict(threshold=threshold, weak_view=[dict(resize, short_side=(48, 64))]),
        objective=dict(
            strong_view=[
                dict(type='RandAugment', aug_space=[[dict(type='Brightness')], [dict(type='Contrast')]], aug_num=1),
                dict(resize, short_side=(48, 64)),
                dict(type='RandomErasing', n_patches=(1, 2), ratio=(0, 0.2)),
            ]
        ),
    )
    memory = dict(capacity=3, encoder=dict(pretrained=dinov2, size=28))
    settings = {'mean-teacher': training, 'ttaod': dict(training, memory=memory, enhancement=dict(threshold=threshold))}
    path.write_text(
        f"_base_ = [__import__('mmdet_ttaod').config_path('_base_/detectors/{base}.py')]\n"
        f'detector = {dict(detector, name=path.stem, resize=resize, max_detections=20)!r}\n'
        f'method_settings = {settings!r}\n'
        f'finetune = {dict(layers=None, view=[resize])!r}\n'
    )
    return str(path)
