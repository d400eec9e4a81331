"""Reports of work directories. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path

from ...utils.errors import InputError, require
from ..comparison_log import LOG_PATH
from .benchmark_report import build_benchmark_report
from .comparison_report import build_comparison_report
from .document import check_report_paths


def write_report(work_dirs: Sequence[Path], output_directory: Path, metric: str | None = None) -> list[Path]:
    """Write report.md, .csv, .tex and .html, and return their paths.

    Args:
        work_dirs: Finished runs of `ttaod test`, or one run of `ttaod run --baseline`.
        output_directory: Files in it are replaced only if they are an earlier report.
        metric: For runs of `ttaod test`. By default that of the first run.
    """
    check_report_paths(output_directory)
    work_dirs = list(dict.fromkeys(work_dirs))
    unlabelled = [work_dir for work_dir in work_dirs if (work_dir / LOG_PATH).is_file()]
    require(
        not unlabelled or (len(work_dirs) == 1 and not metric),
        f'{unlabelled and unlabelled[0]} is a run without labels. Report it alone and without --metric.',
    )
    try:
        report = build_comparison_report(unlabelled[0]) if unlabelled else build_benchmark_report(work_dirs, metric)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(f'The results in {", ".join(map(str, work_dirs))} are malformed ({error!r}).') from error
    return report.write(output_directory)
