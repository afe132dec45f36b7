"""The command-line options that the benchmarks share."""

import os
from pathlib import Path


def add_data_option(parser):
    """Add --data, the directory of the public data sets, which defaults to TINYFOREST_DATA."""
    default = os.environ.get("TINYFOREST_DATA")
    parser.add_argument("--data", type=Path, default=default, required=not default, help="or TINYFOREST_DATA")
