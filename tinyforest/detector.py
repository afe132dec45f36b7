"""The Python API of a trained model. Rarely used packages are imported on first use."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, TypeName
from tinyforest.common.boards import Board
from tinyforest.common.files import to_path
from tinyforest.forest.forest import Forest
from tinyforest.inference.predictor import BatchPredictor, predict_categories
from tinyforest.inference.routing import open_data
from tinyforest.model.file import save_model
from tinyforest.model.option_table import RETRAIN_OPTIONS
from tinyforest.model.options import Options
from tinyforest.model.schema import CategoryModel, Model
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

if TYPE_CHECKING:
    from tinyforest.evaluation.drift import Drift
    from tinyforest.evaluation.metrics import Evaluation
    from tinyforest.export.blob import BlobExport
    from tinyforest.export.exporter import Export


class Detector:
    """An immutable model: methods that train or adjust it return a new Detector.

    `data` is an array of shape (rows, columns), a data frame, an Arrow table, a path or a list of paths.
    `labels` has shape (rows,): 1 for a fault, 0 for normal, -1 for unlabelled. `options` are the command
    line's, with underscores. Scoring returns one value per row or per window; higher is more anomalous.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def __repr__(self) -> str:
        entries = self.model.trained_categories
        counts = {
            "prototypes": sum(entry.prototype_count for entry in entries),
            "trees": sum(entry.tree_count for entry in entries),
        }
        parts = " and ".join(f"{count} {unit}" for unit, count in counts.items() if count) or "a range check"
        return f"<Detector: {parts} on {len(self.columns)} columns>"

    def raw(self, data: Any, **options: Any) -> Ints:
        """The integer scores that the generated C returns for `data`: 0 to 65535."""
        scores = (batch.raw for batch in BatchPredictor(self.model).predict_data(data, options))
        return np.concatenate([np.zeros(0, np.int64), *scores])

    def score(self, data: Any, **options: Any) -> Floats:
        """The scores of `data`, from 0 to 1."""
        return self.raw(data, **options) / INVALID_SCORE

    def predict(self, data: Any, **options: Any) -> Bools:
        """The verdicts on `data`: True for an anomaly."""
        verdicts = (batch.anomaly for batch in BatchPredictor(self.model).predict_data(data, options))
        return np.concatenate([np.zeros(0, bool), *verdicts])

    def explain(self, data: Any, **options: Any) -> list[str]:
        """For each alarm in `data`, its columns by decreasing contribution, joined by ";". "" if normal."""
        batches = BatchPredictor(self.model, ["explanation"]).predict_data(data, options)
        return [text for batch in batches for text in batch.get_annotation("explanation")]

    def evaluate(self, data: Any, labels: Any = None, **options: Any) -> Evaluation:
        """Average precision, AUROC, recall and false-alarm rate on `data`; healthy if unlabelled."""
        from tinyforest.evaluation.metrics import evaluate_predictions

        return evaluate_predictions(self.model, predict_categories(self.model, data, labels, options))

    def drift(self, data: Any, **options: Any) -> list[Drift]:
        """For each category in `data`, whether its distribution differs from the training rows'."""
        from tinyforest.evaluation.drift import measure_drift

        with open_data(self.model, data, options) as table:
            return measure_drift(self.model, table.iter_batches())

    def select(self, data: Any, labels: Any = None, **options: Any) -> Detector:
        """Select among the existing trees with `data`, `labels` or a budget, and reset the threshold."""
        from tinyforest.training.update import reselect_model

        # A saved "none" deferred selection to this call, so it does not carry over.
        saved = self.options.replace(select=None) if self.options.select == "none" else self.options
        return Detector(reselect_model(self.model, data, saved.override(options, RETRAIN_OPTIONS), labels))

    def update(self, data: Any, labels: Any = None, *, skip_alarms: bool = False, **options: Any) -> Detector:
        """Add `data` to the training rows and retrain. `skip_alarms` excludes unlabelled rows that alarm."""
        from tinyforest.training.update import update_model

        merged = self.options.override(options, RETRAIN_OPTIONS)
        model, _ = update_model(self.model, data, merged, labels, skip_alarms)
        return Detector(model)

    def learn(self, data: Any, *, start_over: bool = False, **options: Any) -> Detector:
        """Learn a state of one unit from its healthy `data`, bit for bit as the device does.

        It needs `learn_on_device=True`. Each call adds a state, unless `start_over`. `options` read `data`.
        """
        from tinyforest.training.commissioning import learn_state

        return Detector(learn_state(self.model, data, options, start_over))

    def track(self, data: Any, **options: Any) -> Detector:
        """Let the learnt profile follow ageing: one name_profile_track per row or window of `data`."""
        from tinyforest.training.commissioning import track_drift

        return Detector(track_drift(self.model, data, options))

    def with_profile(self, profile: bytes) -> Detector:
        """Score with the `profile` that a device saved: one storage slot, or both."""
        from tinyforest.training.commissioning import apply_profile

        return Detector(apply_profile(self.model, profile))

    @property
    def profile(self) -> bytes:
        """The learnt profile, as name_profile_save writes it to blank storage."""
        from tinyforest.training.commissioning import encode_profile

        return encode_profile(self.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its sample of the training rows, to the JSON file `path`."""
        save_model(self.model, to_path(path, "path"))

    def export(self, folder: str | os.PathLike[str], **options: Any) -> Export:
        """Write the C and its project to the directory `folder`, and verify them.

        `options` may set board, name, optimize, loadable, input, threshold, flash, ram and max_cycles.
        """
        from tinyforest.export.exporter import export_model, prepare_export

        return export_model(prepare_export(self.model, options), to_path(folder, "folder"))

    def export_blob(self, path: str | os.PathLike[str]) -> BlobExport:
        """Write the parameters to the file `path`, for firmware that was exported with `loadable=True`."""
        from tinyforest.export.blob import export_blob

        return export_blob(self.model, to_path(path, "path"))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model to the ONNX file `path`."""
        from tinyforest.interop.onnx import export_onnx

        export_onnx(self.model, to_path(path, "path"))

    def with_threshold(self, threshold: str | float) -> Detector:
        """Set `threshold` as a score (0.6), a scaled score ("0.5s") or a training percentile ("95%")."""
        return Detector(self.model.with_threshold(threshold))

    def with_input(self, type_name: TypeName) -> Detector:
        """Make the C take readings of the type `type_name`: "int16", "int32" or "float"."""
        self.model.require_input_fits(type_name)
        return Detector(self.model.with_input(type_name))

    def for_category(self, value: str) -> Detector:
        """The detector of the category `value`. Like the device, it scores every row that it is given."""
        return Detector(self.model.for_category(value))

    @property
    def columns(self) -> tuple[str, ...]:
        """The input column names, in the order that arrays and the C use."""
        return self.model.columns

    @property
    def categories(self) -> list[str]:
        """The names of the trained categories."""
        return self.model.category_names

    @property
    def options(self) -> Options:
        return self.model.options

    @property
    def board(self) -> Board | None:
        return self.model.board

    @property
    def category_model(self) -> CategoryModel:
        return self.model.get_single_category()

    @property
    def integer_model(self) -> IntegerModel:
        return self.category_model.integer_model

    @cached_property
    def forest(self) -> Forest:
        """The floating-point forest, whose `score` is the one that the papers define.

        A detector without trees gives the plain forest of its training rows, which has no part in `score`.
        """
        from tinyforest.training.plain_forest import get_or_grow_forest

        return get_or_grow_forest(self.category_model, self.options.forest_settings)

    @property
    def threshold(self) -> float:
        """A row alarms when its score, from 0 to 1, is above this."""
        return self.category_model.threshold / INVALID_SCORE

    @property
    def hash(self) -> str:
        """The model hash, which the generated C also holds."""
        return self.category_model.model_hash
