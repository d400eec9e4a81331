"""The test-time baselines for closed-set detectors. Importing this package registers them."""

from . import bn, cttaod, cttaod_skip, shot, stfar, t3a  # noqa: F401
