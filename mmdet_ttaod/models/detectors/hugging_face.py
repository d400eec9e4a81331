"""Renames the weights of Hugging Face's Grounding DINO, MM-Grounding-DINO and DETR repositories to mmdet's keys."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

Weights = dict[str, Tensor]
_BACKBONE = 'model.backbone.conv_encoder.model.'

# Each rule is applied in turn to every key.
_SWIN_RULES = (
    (r'^embeddings\.patch_embeddings\.', 'patch_embed.'),
    (r'^embeddings\.', 'patch_embed.'),
    (r'^encoder\.layers\.', 'stages.'),
    (r'^hidden_states_norms\.stage(\d)', lambda match: f'norm{int(match[1]) - 1}'),
    (r'layernorm_before', 'norm1'),
    (r'layernorm_after', 'norm2'),
    (r'attention\.output\.dense', 'attn.w_msa.proj'),
    (r'attention\.self\.', 'attn.w_msa.'),
    (r'intermediate\.dense', 'ffn.layers.0.0'),
    (r'output\.dense', 'ffn.layers.1'),
)
_GROUNDING_DINO_RULES = (
    (r'^model\.', ''),
    (r'^text_backbone\.', 'language_model.language_backbone.body.model.'),
    (r'^text_projection\.', 'text_feat_map.'),
    (r'^input_proj_vision\.3\.', 'neck.extra_convs.0.'),
    (r'^input_proj_vision\.', 'neck.convs.'),
    (r'^(neck\.\w+\.\d)\.0\.', r'\1.conv.'),
    (r'^(neck\.\w+\.\d)\.1\.', r'\1.gn.'),
    (r'^encoder\.layers\.(\d+)\.text_enhancer_layer\.', r'encoder.text_layers.\1.'),
    (r'^encoder\.layers\.(\d+)\.fusion_layer\.', r'encoder.fusion_layers.\1.'),
    (r'\.deformable_layer\.', '.'),
    (r'^(encoder\.fusion_layers\..*)vision_param', r'\1gamma_v'),
    (r'^(encoder\.fusion_layers\..*)text_param', r'\1gamma_l'),
    (r'^(encoder\.fusion_layers\..*)vision', r'\1v'),
    (r'^(encoder\.fusion_layers\..*)text', r'\1l'),
    (r'^(encoder\.text_layers|decoder\.layers)(\.\d+\.self_attn)\.', r'\1\2.attn.'),
    (r'layer_norm_before|self_attn_layer_norm', 'norms.0'),
    (r'layer_norm_after|encoder_attn_text_layer_norm', 'norms.1'),
    (r'encoder_attn_layer_norm', 'norms.2'),
    (r'^(encoder\..*)final_layer_norm', r'\1norms.1'),
    (r'final_layer_norm', 'norms.3'),
    (r'encoder_attn_text\.', 'cross_attn_text.attn.'),
    (r'encoder_attn\.', 'cross_attn.'),
    (r'\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.fc2\.', '.ffn.layers.1.'),
    (r'^decoder\.layer_norm\.', 'decoder.norm.'),
    (r'reference_points_head', 'ref_point_head'),
    (r'^query_position_embeddings', 'query_embedding'),
    (r'^enc_output_norm\.', 'memory_trans_norm.'),
    (r'^enc_output\.', 'memory_trans_fc.'),
    (r'^(decoder\.)?bbox_embed\.', 'bbox_head.reg_branches.'),
    (r'^(decoder\.)?class_embed\.', 'bbox_head.cls_branches.'),
    (r'^encoder_output_bbox_embed\.', 'bbox_head.reg_branches.last.'),
    (r'^encoder_output_class_embed\.', 'bbox_head.cls_branches.last.'),
    (r'(reg_branches\.\w+)\.layers\.(\d)', lambda match: f'{match[1]}.{2 * int(match[2])}'),
)
_DETR_RULES = (
    (rf'^{re.escape(_BACKBONE)}', 'backbone.'),
    (r'^model\.', ''),
    (r'^input_projection\.', 'neck.convs.0.conv.'),
    (r'^query_position_embeddings', 'query_embedding'),
    (r'self_attn_layer_norm', 'norms.0'),
    (r'encoder_attn_layer_norm', 'norms.1'),
    (r'^(encoder\..*)final_layer_norm', r'\1norms.1'),
    (r'final_layer_norm', 'norms.2'),
    (r'^decoder\.layernorm', 'decoder.post_norm'),
    (r'self_attn\.', 'self_attn.attn.'),
    (r'encoder_attn\.', 'cross_attn.attn.'),
    (r'\.([qkv])_proj\.', lambda match: f'.{dict(q="query", k="key", v="value")[match[1]]}.'),
    (r'\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.fc2\.', '.ffn.layers.1.'),
    (r'^class_labels_classifier', 'bbox_head.fc_cls'),
    (r'^bbox_predictor\.layers\.0', 'bbox_head.reg_ffn.layers.0.0'),
    (r'^bbox_predictor\.layers\.1', 'bbox_head.reg_ffn.layers.1'),
    (r'^bbox_predictor\.layers\.2', 'bbox_head.fc_reg'),
)
# DETR's classifier has a row for each COCO category id from 0 to 90, then the background. These ids are unused.
_COCO_ROW_COUNT, _UNUSED_COCO_IDS = 92, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def is_hugging_face(weights: Weights) -> bool:
    return any(key.startswith(_BACKBONE) for key in weights)


def convert_grounding_dino_weights(weights: Weights, decoder_layer_count: int) -> Weights:
    swin = convert_swin_weights(
        {key.removeprefix(_BACKBONE): weights[key] for key in weights if key.startswith(_BACKBONE)}
    )
    converted = _rename_keys(
        {key: weights[key] for key in weights if not key.startswith(_BACKBONE)}, _GROUNDING_DINO_RULES
    )
    _join_projections(converted, r'(.*\.attn\.)query\.(weight|bias)', r'\1in_proj_\2')
    for key in list(converted):
        converted[key] = torch.atleast_1d(converted[key])
        if match := re.fullmatch(r'(bbox_head\.\w+_branches)\.(0|last)\.(.*)', key):
            if match[2] == 'last':
                converted[f'{match[1]}.{decoder_layer_count}.{match[3]}'] = converted.pop(key)
            for layer in range(decoder_layer_count) if match[2] == '0' else ():  # Shared heads are stored once.
                converted.setdefault(f'{match[1]}.{layer}.{match[3]}', converted[key].clone())
    return converted | {f'backbone.{key}': value for key, value in swin.items()}


def convert_detr_weights(weights: Weights) -> Weights:
    converted = _rename_keys(weights, _DETR_RULES)
    _join_projections(converted, r'(.*\.attn\.)query\.(weight|bias)', r'\1in_proj_\2')
    for key, value in converted.items():
        if key.startswith('bbox_head.fc_cls.') and len(value) == _COCO_ROW_COUNT:
            converted[key] = value[[row for row in range(len(value)) if row not in _UNUSED_COCO_IDS]]
    return converted


def convert_swin_weights(weights: Weights) -> Weights:
    renamed = _rename_keys(
        {key: weights[key] for key in weights if not key.startswith(('layernorm.', 'swin.layernorm.'))}, _SWIN_RULES
    )
    _join_projections(renamed, r'(.*\.w_msa\.)query\.(weight|bias)', r'\1qkv.\2')
    for key, value in renamed.items():
        if '.downsample.' in key:  # transformers orders a 2 x 2 cell as (column, row, channel), mmdet in reverse.
            renamed[key] = value.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
    return renamed


def _rename_keys(weights: Weights, rules: Sequence[tuple[str, object]]) -> Weights:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
        renamed[key] = value
    return renamed


def _join_projections(weights: Weights, query_pattern: str, joined: str) -> None:
    """Replaces each query, key and value projection by their concatenation, under the key template `joined`."""
    for key in list(weights):
        if match := re.fullmatch(query_pattern, key):
            parts = [f'{match[1]}{part}.{match[2]}' for part in ('query', 'key', 'value')]
            if all(part in weights for part in parts):
                weights[match.expand(joined)] = torch.cat([weights.pop(part) for part in parts])
