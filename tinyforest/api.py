"""The functions that create a Detector."""

import os
from typing import Any

from tinyforest.common.files import to_path
from tinyforest.detector import Detector
from tinyforest.interop.importing import create_imported_model
from tinyforest.interop.sklearn import read_sklearn
from tinyforest.model.file import load_model
from tinyforest.model.option_table import IMPORT_OPTIONS
from tinyforest.model.options import Options


def train(data: Any, labels: Any = None, **options: Any) -> Detector:
    """Train on `data`: an array of shape (rows, columns), a data frame, an Arrow table, or paths.

    `labels` has shape (rows,): 1 for a fault, 0 for normal, and -1, NaN or None for unlabelled; or name
    a column with `label`. `options` are the command line's, with underscores: `flash="2KB"`.
    """
    from tinyforest.training.fit import train_model

    return Detector(train_model(data, Options().override(options), labels))


def load(path: str | os.PathLike[str]) -> Detector:
    """Read the model file `path`, saved by this release or an earlier one."""
    return Detector(load_model(to_path(path, "path")))


def from_sklearn(fitted: Any, **options: Any) -> Detector:
    """Import the scikit-learn IsolationForest `fitted`. `options` may set names, input, threshold, name."""
    return Detector(create_imported_model(read_sklearn(fitted), Options().override(options, IMPORT_OPTIONS)))


def from_spark(folder: str | os.PathLike[str], **options: Any) -> Detector:
    """Import the linkedin/isolation-forest model in the directory `folder`. `options`: as `from_sklearn`."""
    from tinyforest.interop.spark import read_spark

    merged = Options().override(options, IMPORT_OPTIONS)
    imported = read_spark(to_path(folder, "folder"), len(merged.read_options.names) or None)
    return Detector(create_imported_model(imported, merged))
