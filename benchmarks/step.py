"""Times full-size Grounding DINO Swin-T against stock mmdet: a prediction, and the paper's step.

The step is two teacher passes, the student's loss and the backward pass. Both sides have the same weights,
images, five pseudo-labels and dropout modes. Stock has frozen weights and no gradient checkpointing.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

SCRIPT_DIRECTORY = Path(__file__).parent
MAIN_CASE = dict(classes=20, sizes=[(800, 1067)], batch=1)
SIDES = ['stock', 'ours', 'ours-fp32', 'stock-bf16', 'transformers']
SMALL_SIZES = [(400, 533)]
CASES: dict[str, dict[str, Any]] = {
    '1 class': dict(classes=1, sizes=SMALL_SIZES),
    'small': dict(sizes=SMALL_SIZES),
    '80 classes': dict(classes=80, sizes=SMALL_SIZES),
    'batch of 4': dict(batch=4, sizes=SMALL_SIZES),
    'mixed sizes': dict(sizes=[(480, 613), (571, 400), (352, 900)]),
    'large': dict(sizes=[(1200, 1333)]),
}


def run_script(script: str, *arguments: str) -> str | None:
    """Returns the last line that the script prints, or None if the process failed or ran out of memory."""
    process = subprocess.run([sys.executable, SCRIPT_DIRECTORY / script, *arguments], capture_output=True, text=True)
    if process.returncode:
        print(f'{script} failed ({process.returncode}): {process.stderr[-400:]}', file=sys.stderr)
        return None
    return process.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--json', action='store_true', help='print only the six headline figures')
    parser.add_argument('--cases', nargs='+', choices=['main', *CASES, 'largest batch'], default=['main'])
    parser.add_argument('--sides', nargs='+', choices=SIDES)
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--precision', choices=['auto', 'fp32', 'bf16'], default='auto', help='of our side')
    parser.add_argument('--repeats', type=int, help='default: 3, and 20 on a GPU')
    parser.add_argument('--predict-only', action='store_true')
    options = parser.parse_args()
    if run_script('weights.py') is None:
        sys.exit(1)
    options.repeats = options.repeats or (20 if options.device == 'cuda' else 3)

    def measure_side(name: str, side: str) -> dict[str, float]:
        case = MAIN_CASE | {'main': {}, 'largest batch': dict(batch=4, sizes=[(1200, 1333)]), **CASES}[name]
        case |= dict(side=side, device=options.device, precision=options.precision, repeats=options.repeats)
        case |= dict(teacher=name != 'largest batch')  # That case measures only the student's memory.
        case |= dict(step=not options.predict_only, warm_up=case['sizes'][0] if name == 'main' else (320, 427))
        return json.loads(run_script('sides.py', json.dumps(case)) or '{}')

    if options.json:
        stock, ours = measure_side('main', 'stock'), measure_side('main', 'ours')
        figures = {prefix + key: side[key] for key in ours for prefix, side in (('stock_', stock), ('', ours))}
        print(json.dumps(figures))
        sys.exit(not figures)
    if options.device == 'cuda':
        from mmdet_ttaod.ops.deformable import has_mmcv_cuda_op

        print(f"mmcv's compiled op is {'installed' if has_mmcv_cuda_op() else 'not installed'}.")
    for name in options.cases:
        stock = {}
        for side in options.sides or (SIDES if name == 'main' else SIDES[:2]):
            measured = measure_side(name, side)
            stock = measured if side == 'stock' else stock
            cells = [
                f'{key} {value:.3g}' + (f' ({stock[key] / value:.2f}x)' if key in stock and side != 'stock' else '')
                for key, value in measured.items()
            ]
            print(f'{name:14} {side:13}', '   '.join(cells) or 'failed', flush=True)


if __name__ == '__main__':
    main()
