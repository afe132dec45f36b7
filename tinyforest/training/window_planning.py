"""Plans the candidate features of windows from the healthy signals, the options and the budget."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.common.arrays import Floats
from tinyforest.common.boards import Board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import MAX_COLUMNS
from tinyforest.data.batch import FAULT
from tinyforest.data.names import format_names
from tinyforest.data.reservoir import Reservoir
from tinyforest.features.activity import list_comparisons
from tinyforest.features.bands import choose_envelope, create_requested_band, plan_bands
from tinyforest.features.envelope import Envelope
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.spectrum import ENVELOPE_STATISTICS, SPECTRUM_STATISTICS, Spectrum, get_fft_length
from tinyforest.features.window_request import SEGMENT_FEATURES, WindowRequest
from tinyforest.features.window_roles import (
    AMPLITUDE_STATISTICS,
    LEVEL_STATISTICS,
    SHAPE_STATISTICS,
    match_statistics,
)
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.features.windowing import NO_FLOOR
from tinyforest.inference.routing import Pipelines
from tinyforest.model.budgets import get_explicit_budget, get_training_budget, widen_budget
from tinyforest.model.options import Options
from tinyforest.model.schema import Category
from tinyforest.training.feature_selection import MAX_DIMENSION_COUNT, create_core_model
from tinyforest.training.planning import CategoryPlan, get_sampling_pipelines, replan_features
from tinyforest.training.screening import ScreenedReadings
from tinyforest.training.window_survey import (
    WindowSurvey,
    create_survey_pipeline,
    thin_windows,
)

BAND_COUNTS = (16, 14, 12, 10, 8, 6, 4)  # for each signal; more add more noise than resolution
MIN_SAMPLES_PER_BAND = 4  # of a segment: two bins
MIN_SPECTRUM_WINDOW = 32
MIN_RESOLVED_STEPS = 2  # of the running sums' samples, in a signal's RMS


def plan_windows(
    plans: Mapping[Category, CategoryPlan],
    readings: Mapping[Category, ScreenedReadings],
    options: Options,
    board: Board | None,
    sample_log: Callable[[Pipelines], Mapping[Category, Reservoir]],
) -> dict[Category, CategoryPlan]:
    """Give the window pipeline of each of `plans` its features. `sample_log` runs pipelines over the log."""
    request, planned = options.window_request, dict(plans)
    if options.highpass is not None and not options.rate:
        raise TinyforestError("--highpass is in Hz, so it needs the sample rate: add --rate HZ")
    request.list_segment_lengths()  # rejects an invalid --band before any pass
    planner = WindowPlanner(
        request,
        get_training_budget(options, board),
        get_explicit_budget(options, board),
        options.learn_on_device,
    )

    def sample_healthy_windows(pipelines: Pipelines) -> dict[Category, Floats]:
        thinned = {
            key: CategoryPlan(thin_windows(each, readings[key].sample)) for key, each in pipelines.items()
        }
        reservoirs = sample_log(get_sampling_pipelines(thinned)) if thinned else {}
        values = {key: each.values[each.labels != FAULT] for key, each in reservoirs.items()}
        return {key: rows for key, rows in values.items() if len(rows)}

    surveys = {
        category: survey
        for category, plan in plans.items()
        if request.requires_spectrum
        or (options.uses_distance_term(readings[category].sample.has_labels) and not request.window_features)
        if (survey := create_survey_pipeline(plan.pipeline))
    }
    for category, rows in sample_healthy_windows(surveys).items():
        survey_result = WindowSurvey.from_features(rows, surveys[category])
        pipeline, notes = planner.plan_features(plans[category].pipeline, survey_result)
        plan = replan_features(readings[category], pipeline)
        planned[category] = replace(plan, notes=plan.notes + notes)
    if request.allow_quieter:
        for category, rows in sample_healthy_windows(
            {key: each.pipeline for key, each in planned.items()}
        ).items():
            planned[category] = replace(
                planned[category], pipeline=_add_floors(planned[category].pipeline, rows)
            )
    return planned


def widen_for_windows(
    budget: Budget, pipeline: FeaturePipeline, options: Options, board: Board | None
) -> Budget:
    """Raise the limits that only `board` implies, if they cannot hold the core features of `pipeline`.

    Running sums keep the RAM limit, since selection can leave some of them out.
    """
    if not pipeline.windowing:
        return budget
    cost = budget.estimate_cost(create_core_model(pipeline, options.learn_on_device))
    return widen_budget(budget, cost if pipeline.windowing.spectrum else replace(cost, ram=0), options, board)


@dataclass(frozen=True)
class WindowPlanner:
    request: WindowRequest
    budget: Budget
    explicit_budget: Budget  # `budget` without the limits that only the board implies
    can_learn: bool = False

    def plan_features(
        self, pipeline: FeaturePipeline, survey: WindowSurvey
    ) -> tuple[FeaturePipeline, tuple[str, ...]]:
        """Return the window `pipeline` with the features that suit its `survey`, and notes for the user."""
        windowing, notes, is_required = (
            pipeline.windowing,
            tuple[str, ...](),
            self._requires_spectrum(pipeline),
        )
        assert windowing
        if survey.is_oscillating.any() and not self.request.window_features:
            names = format_names(list(compress(pipeline.signal_names, survey.is_oscillating)))
            notes += (
                f"The oscillation of {names} is monitored, not the level: "
                "--window-features mean,spectrum,power,flat monitors both.",
            )
        fallback = self._set_features(
            pipeline, None, self._filter_names(windowing.statistic_names, survey), survey
        )
        if not is_required and (windowing.length < MIN_SPECTRUM_WINDOW or survey.is_slow.all()):
            return fallback, notes
        candidates = []
        for candidate in self._generate_spectral_pipelines(pipeline, survey):
            if self._fits_budget(candidate, self.budget):
                return candidate, notes
            candidates.append(candidate)
        # Running sums cannot see a ripple that is finer than their samples, or hidden by a moving level.
        is_unresolved = survey.is_drifting | (survey.rms < np.ldexp(MIN_RESOLVED_STEPS, windowing.exponents))
        if is_required or (survey.has_peak & is_unresolved).any():
            fitting = (each for each in reversed(candidates) if self._fits_budget(each, self.explicit_budget))
            if smallest := next(fitting, candidates[-1] if is_required else None):
                return smallest, notes
        if candidates and survey.has_peak.any():
            notes += (self._describe_missing_spectrum(candidates[0]),)
        return fallback, notes

    def _set_features(
        self,
        pipeline: FeaturePipeline,
        spectrum: Spectrum | None,
        running_sums: tuple[str, ...],
        survey: WindowSurvey,
    ) -> FeaturePipeline:
        pipeline = pipeline.with_spectrum(spectrum, running_sums)
        if self.request.window_features:
            return pipeline
        assert pipeline.windowing
        oscillating, slow = (
            tuple(np.flatnonzero(mask).tolist()) for mask in (survey.is_oscillating, survey.is_slow)
        )
        return pipeline.replace(
            windowing=pipeline.windowing.replace(oscillating_signals=oscillating, slow_signals=slow)
        )

    def _describe_missing_spectrum(self, pipeline: FeaturePipeline) -> str:
        cost = self.budget.estimate_cost(create_core_model(pipeline, self.can_learn))
        cycles = f" --max-cycles {cost.cycles}" if self.budget.cycles else ""
        return (
            "No spectrum fits the budget, so the features are running sums, which miss more faults: "
            f"--flash {cost.flash} --ram {cost.ram}{cycles} holds a full one."
        )

    def _requires_spectrum(self, pipeline: FeaturePipeline) -> bool:
        names = pipeline.activity.feature_names if pipeline.activity else []
        return self.request.requires_spectrum or any(
            name.rpartition(".")[2] in SEGMENT_FEATURES for name in names
        )

    def _fits_budget(self, pipeline: FeaturePipeline, budget: Budget) -> bool:
        if self.request.allow_quieter:  # floors cost the same whatever their values
            pipeline = _add_floors(pipeline, np.zeros((1, len(pipeline.feature_names))))
        return budget.fits(create_core_model(pipeline, self.can_learn))

    def _filter_names(self, names: tuple[str, ...], survey: WindowSurvey) -> tuple[str, ...]:
        """Return the default statistics among `names` that the signals and the options leave."""
        if self.request.window_features:
            return names
        excluded = set(SHAPE_STATISTICS if self.request.allow_quieter else ())
        if survey.is_oscillating.all():
            excluded |= LEVEL_STATISTICS
        return tuple(name for name in names if name not in excluded)

    def _generate_spectral_pipelines(
        self, pipeline: FeaturePipeline, survey: WindowSurvey
    ) -> Iterator[FeaturePipeline]:
        """Yield pipelines with a spectrum, best first: fewer bands still cover every frequency."""
        request, rate = self.request, self.request.rate
        names = self._filter_names(request.window_features or ("mean", *SEGMENT_FEATURES, "flat"), survey)
        statistic_names = tuple(name for name in SPECTRUM_STATISTICS if name in names)
        running_sums = tuple(name for name in STATISTICS if name in names and name != "flat")
        envelopes: tuple[Envelope, ...] = ()
        if ENVELOPE_STATISTICS & set(names):
            envelopes = tuple(choose_envelope(powers, rate) for powers in survey.spectra)
        lengths = request.list_segment_lengths()
        fixed_count = len(statistic_names) + len(running_sums) + len(request.frequency_ranges)
        max_count = min(lengths[0] // MIN_SAMPLES_PER_BAND, MAX_COLUMNS // len(survey.spectra) - fixed_count)
        max_count = min(
            max_count, MAX_DIMENSION_COUNT // len(survey.spectra) - 2
        )  # beside the mean and power
        counts = [count for count in BAND_COUNTS if count <= max_count]
        if self._requires_spectrum(pipeline) and not counts:
            counts = [max(max_count, 1)]
        for band_count in counts if "spectrum" in names else [0]:
            for length in (each for each in lengths if each >= MIN_SAMPLES_PER_BAND * band_count):
                fft_length = get_fft_length(length)
                requested = tuple(
                    create_requested_band(low, high, fft_length, rate or 1)
                    for low, high in request.frequency_ranges
                )
                bands = tuple(
                    requested + (plan_bands(powers, fft_length, band_count, rate) if band_count else ())
                    for powers in survey.spectra
                )
                yield self._set_features(
                    pipeline, Spectrum(length, statistic_names, bands, envelopes), running_sums, survey
                )


def _add_floors(pipeline: FeaturePipeline, features: Floats) -> FeaturePipeline:
    """Raise each amplitude to its median in the healthy `features`, so that any fall looks typical."""
    windowing = pipeline.windowing
    assert windowing
    medians = np.median(features, axis=0).astype(np.int64)
    floors = np.where(match_statistics(windowing, AMPLITUDE_STATISTICS), medians, NO_FLOOR)
    floors[[each.index for each in list_comparisons(pipeline.window_condition)]] = (
        NO_FLOOR  # --active needs the fall
    )
    return pipeline.replace(windowing=windowing.replace(floors=floors))
