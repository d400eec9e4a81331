"""Saves small stock mmdet models and what they compute. Run as a script, on the classic stack if there is one."""

import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from unittest import mock

if int(version('transformers').split('.')[0]) >= 5:
    import mmdet_ttaod  # noqa: F401  (Stock mmdet cannot run on this stack unpatched.)

import stock
import tiny
import torch

CLASSES = ['cat', 'traffic light', 'dog', 'zebra']
ARCHITECTURES = {'mm-gdino-t': tiny.GDINO, 'gdino-t': tiny.GDINO_ORIGINAL, 'glip-t': tiny.GLIP}
# Each image's height, width and number of targets.
BATCHES = {'single': [(75, 101, 3)], 'padded': [(70, 96, 3), (70, 70, 0), (93, 61, 2)], 'unlabelled': [(75, 101, 0)]}


def record_outputs(model, images, targets, prompts):
    """Predictions, losses and prompt gradients, with the choices that a near-tie or chance could change."""
    recorded = {}
    topk = torch.topk

    def recording_topk(*args, **kwargs):
        result = topk(*args, **kwargs)
        recorded['topk'] = result[1]
        return result

    with (
        stock.apply_prompts(model, prompts[0], prompts[1:]) if prompts else nullcontext(),
        mock.patch('torch.topk', recording_topk),
    ):
        with torch.no_grad():
            instances = [
                sample.pred_instances
                for sample in model.predict(*stock.prepare_batch(model, images, CLASSES), rescale=False)
            ]
        recorded['predictions'] = [(item.bboxes, item.scores, item.labels) for item in instances]
        inputs, samples = stock.prepare_batch(model, images, CLASSES, targets)
        model.training = True  # and no layer below it: no dropout
        if hasattr(model, 'dn_query_generator'):
            recorded['denoising'] = type(model.dn_query_generator).__call__(model.dn_query_generator, samples)
            with mock.patch.object(type(model.dn_query_generator), '__call__', return_value=recorded['denoising']):
                losses = model.loss(inputs, samples)
        else:
            losses = model.loss(inputs, samples)
        model.training = False
    recorded['losses'] = {name: term.detach().sum() for name, term in losses.items()}
    if prompts:
        recorded['gradients'] = torch.autograd.grad(sum(losses.values()), prompts)
    return recorded


def main(directory):
    for name, architecture in ARCHITECTURES.items():
        torch.manual_seed(0)
        width = 768 if architecture == tiny.GLIP else 32
        model = stock.build_model(
            architecture, tiny.overrides(architecture, tiny.write_bert(directory / f'{name}-bert', width))
        )
        stock.randomize_weights(model)
        if architecture == tiny.GDINO_ORIGINAL:  # Its logits have no scale, and would saturate.
            model.decoder.norm.weight.mul_(0.1)
            model.memory_trans_norm.weight.mul_(0.1)
        torch.save(dict(state_dict=model.state_dict()), directory / f'{name}.pth')
        tokens = model.get_tokens_and_prompts(CLASSES, True)[0].attention_mask.sum()
        widths = [block.norm1.weight.numel() for stage in model.backbone.stages for block in stage.blocks]
        prompts = [
            (0.3 * torch.randn(tokens, width)).requires_grad_(),
            *(torch.randn(3, w).requires_grad_() for w in widths),
        ]
        cases = dict(keys=list(model.state_dict()), prompts=[prompt.detach() for prompt in prompts])
        for batch, sizes in BATCHES.items():
            images = [torch.randint(256, (3, *size), dtype=torch.uint8) for *size, _ in sizes]
            boxes = torch.tensor([[5.0, 8, 40, 50], [20, 10, 58, 66], [3, 30, 30, 60]])
            targets = [(boxes[3 - count :], torch.tensor([1, 3, 0])[3 - count :]) for *_, count in sizes]
            cases[batch] = dict(images=images, targets=targets)
            cases[batch]['plain'] = record_outputs(model, images, targets, [])
            cases[batch]['prompted'] = record_outputs(model, images, targets, prompts)
        torch.save(cases, directory / f'{name}.cases')


if __name__ == '__main__':
    main(Path(sys.argv[1]))
