"""The only package that patches upstream packages. Each patch runs when its target module is first imported."""

from wrapt import register_post_import_hook

from . import bert, mmcv_lite, openmmlab


def install_patches() -> None:
    for module, patch in (
        ('mmcv', mmcv_lite.install_extension_stub),
        ('mmcv.utils.ext_loader', openmmlab.patch_find_loader),
        ('mmengine.utils.dl_utils.misc', openmmlab.patch_find_loader),
        ('mmengine.config', openmmlab.patch_package_lookup),
        ('mmengine.config', openmmlab.patch_adapter_backbone_lookup),
        ('mmengine.runner.checkpoint', openmmlab.patch_checkpoint_loader),
        ('mmdet.registry', openmmlab.add_plugin_to_registries),
        ('mmdet', openmmlab.skip_mmpretrain_multimodal),
        ('mmdet.utils.dist_utils', openmmlab.patch_loss_reduction),
        ('transformers.modeling_utils', bert.restore_modeling_helpers),
        ('mmdet.models.utils.vlfuse_helper', bert.patch_fusion_layers),
        ('mmdet.models.language_models.bert', bert.patch_language_model),
    ):
        register_post_import_hook(patch, module)
