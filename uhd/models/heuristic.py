"""One UHD at work for one engine. Nothing is checked, read or lowered until a ranking needs it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any

from uhd.errors import MissingModel, ModelError
from uhd.models.features import Features, FeatureSet, check_feature, default_of, marks_kernels
from uhd.models.format import TrainedAgainst, Uhd, ValueRange
from umd.expr import NUMBER, Binding, Checker, Expr, Interpreter, Metadata, expand, show
from umd.expr.lowering import LoweredFunctions
from umd.expr.tree import constant
from umd.files.diagnostics import DescriptorError, Diagnostic, Place, errors_in, has_errors
from umd.files.documents import Expression
from umd.lazy import lazy

if TYPE_CHECKING:
    from uhd.models.adapters import Model

NativeScore = Callable[[Checker, Binding, Metadata], object]
# What one pack adds to a ranking, for any problem: an item for each of its kernels.
PackScorer = Callable[[Binding], list[Any]]

_UNDO: dict[str, Callable[[float], float]] = {
    "identity": float,
    "log": math.exp,
    "log1p": math.expm1,
    "exp": math.log,
    "sqrt": lambda root: root * root if root >= 0 else math.nan,
}


class Heuristic:
    """A UHD bound to an engine. `packs` holds each pack's checker, and `loaded` the descriptors' revisions.

    Methods raise ModelError when the heuristic cannot be used. `static_order` scores nothing, and has no use for this.
    """

    def __init__(
        self,
        uhd: Uhd,
        place: Place,
        packs: Iterable[Checker],
        loaded: TrainedAgainst | None = None,
        *,
        native: NativeScore | None = None,
        trusted: bool = False,
    ) -> None:
        self.uhd, self.place = uhd, place
        self._packs, self._loaded, self._native = packs, loaded, native
        self._trusted = trusted
        self._prefers_high = not uhd.prefers_low
        self.features_in = cache(self._features_in)
        self._lowered = LoweredFunctions()
        self._checked: dict[tuple[object, ...], tuple[Expr, list[Diagnostic]]] = {}
        self._lets = cache(Checker.let_keys)
        self._met: list[Checker] = []
        self._first_alike = cache(self._first_with_scope_of)

    def scorer(self, pack: Checker, kernels: Sequence[Metadata]) -> PackScorer:
        """A pack's scorer, with all the work done that needs no problem. It serves for just these kernels."""
        if isinstance(model := self.model, str):
            raise ModelError(model)
        if native := self._native:
            return lambda binding: [_as_score(native(pack, binding, kernel)) for kernel in kernels]
        if isinstance(features := self.features_in(pack), str):
            raise ModelError(features)
        if model:
            return model.for_kernels(features, kernels)
        return lambda binding: [score for (score,) in features.every.rows(binding, kernels)]

    @lazy
    def may_skip_kernels(self) -> bool:
        """Whether it scores the kernels that it knows among others. A model of hipDNN's scores all or none."""
        model = self.model if self.uhd.is_trained_by_ukd else None
        return model is not None and not isinstance(model, str) and model.scores_each_pack

    def scorer_of_known(self, pack: Checker, kernels: Sequence[Metadata]) -> tuple[PackScorer, tuple[str, ...]]:
        """A scorer in which each kernel that the model may skip has the worst score, and why they are skipped."""
        try:
            return self.scorer(pack, kernels), ()
        except ModelError:
            if not self.may_skip_kernels or isinstance(features := self.features_in(pack), str):
                raise
        causes = list(map(features.of_kernel.why_unknown, kernels))
        known = [kernel for kernel, cause in zip(kernels, causes, strict=True) if not cause]
        score_known: PackScorer = self.scorer(pack, known) if known else lambda binding: []
        worst = self.uhd.worst_score

        def scorer(binding: Binding) -> list[float]:
            scores = iter(score_known(binding))
            return [worst if cause else next(scores) for cause in causes]

        return scorer, tuple(dict.fromkeys(filter(None, causes)))

    def demotions(self, pack: Checker, kernels: Sequence[Metadata]) -> list[tuple[float, ...]]:
        """A key for each kernel, by which those that training found unverified, and then failed, sort last."""
        marks = [index for index, written in enumerate(self._signature) if marks_kernels(written)]
        checked = [self._checked_in(pack, index) for index in reversed(marks)]
        exprs = [constant(False) if has_errors(faults) or expr.reads_problem else expr for expr, faults in checked]
        return FeatureSet(exprs, lambda expr: True, self._lowered).rows([], kernels) if exprs else [()] * len(kernels)

    def rank(self, items: list[Any], static_order: Sequence[int]) -> tuple[list[int], list[float]]:
        """The candidates' positions, best first, and by position their raw scores. Ties keep their `static_order`.

        `items` is what each pack's scorer gave, end to end.
        """
        model = self.model
        assert not isinstance(model, str)
        raw, ahead = model.scores(items) if model else (items, None)
        order = sorted(static_order, key=raw.__getitem__, reverse=self._prefers_high)
        if ahead:
            order.sort(key=ahead.__getitem__, reverse=True)
        return order, raw

    def score(self, raw: float) -> float | None:
        """A score in the metric's units. None if there is no score, or the transform cannot give that value."""
        try:
            score = _UNDO[self.uhd.score.transform](raw)
        except (OverflowError, ValueError):
            return None
        return score if math.isfinite(score) and math.isfinite(raw) else None

    def tflops(self, raw: float, flops: float | None) -> float | None:
        """A calibrated score as a speed, which can be compared across engines."""
        score = self.score(raw) if self.uhd.score.calibrated else None
        if score is None or score <= 0:
            return None
        if self.uhd.score.quantity == "tflops":
            return score
        return flops / score * 1e-9 if flops else None

    def outside_training(self, pack: Checker, binding: Binding) -> list[str]:
        """Each way in which the problem is unlike all those that the model was trained on."""
        found, evaluate = [], Interpreter(binding, {})
        for reference, seen in self.uhd.training_range.items():
            try:
                value = evaluate(pack.check_alone(reference))
            except DescriptorError:
                continue
            if isinstance(seen, ValueRange) and isinstance(value, int | float) and not seen.min <= value <= seen.max:
                found.append(f"{reference} = {value} (trained on {seen.min} to {seen.max})")
            elif isinstance(seen, list) and isinstance(value, str) and value not in seen:
                found.append(f"{reference} = {show(value)} (trained on {', '.join(seen)})")
        return found

    def check(self) -> list[Diagnostic]:
        """All that would keep it from ranking. Reads the model's file, and never runs foreign code."""
        faults: list[Diagnostic] = []
        for pack in self._packs:
            self._check_inputs(pack, faults)
        serves_a_pack = not all(isinstance(self.features_in(pack), str) for pack in self._packs)
        if has_errors(faults) and serves_a_pack and self.may_skip_kernels:
            cause = f"the model cannot score one of the packs, so train it again: {errors_in(faults)[0].message}"
            faults = [(self.place / "features_signature").report("note", cause)]
        if mismatch := self._mismatch():
            faults.append((self.place / "trained_against").error(mismatch))
        body = self.place / self.uhd.adapter
        if self.uhd.reads_features:
            from uhd.models.adapters import load_model, read_artifact

            try:
                if self.uhd.custom_library:
                    read_artifact(self.uhd, self.place.document.folder)
                else:
                    load_model(self.uhd, self.place.document.folder, trusted=False)
            except ModelError as error:
                faults.append(body.report("warning" if isinstance(error, MissingModel) else "error", str(error)))
        return list(dict.fromkeys(faults))

    @lazy
    def model(self) -> "Model | str | None":
        """The model, or the reason why there is none, so that a broken file is read only once."""
        if (mismatch := self._mismatch()) or not self.uhd.reads_features:
            return mismatch
        from uhd.models.adapters import load_model

        try:
            return load_model(self.uhd, self.place.document.folder, self._trusted)
        except ModelError as error:
            return str(error)

    def _mismatch(self) -> str | None:
        return self.uhd.trained_against.mismatch(self._loaded) if self.uhd.trained_against and self._loaded else None

    def _features_in(self, pack: Checker) -> Features | str:
        """The features in one pack, or the reason why it has none."""
        faults: list[Diagnostic] = []
        exprs = self._check_inputs(pack, faults)
        return errors[0].message if (errors := errors_in(faults)) else Features(exprs, self._lowered)

    def _check_inputs(self, pack: Checker, faults: list[Diagnostic]) -> list[Expr]:
        if self.uhd.formula:
            checker = pack.fork()
            score = checker.check(self.uhd.formula.score, self.place / "formula" / "score", NUMBER)
            faults += checker.faults
            return [score]
        return [self._check_feature(pack, index, faults) for index in range(len(self.uhd.features_signature))]

    def _check_feature(self, pack: Checker, index: int, faults: list[Diagnostic]) -> Expr:
        """A feature in one pack. It is its default where the pack lacks its names, if another pack has them."""
        default = default_of(self._signature[index])
        lacks_lets = not self._lets_read[index] <= self._lets(pack).keys()
        if default is not None and (lacks_lets or has_errors(self._checked_in(pack, index)[1])):
            having_lets = (each for each in self._packs if self._lets_read[index] <= self._lets(each).keys())
            if not all(has_errors(self._checked_in(each, index)[1]) for each in having_lets):
                return constant(default)
        expr, found = self._checked_in(pack, index)
        faults += found
        return expr

    def _checked_in(self, pack: Checker, index: int) -> tuple[Expr, list[Diagnostic]]:
        """A feature and its faults. Packs that agree on the pattern and on its `let` names share one check."""
        lets = self._lets(pack)
        key = (index, self._first_alike(pack), *map(lets.get, self._lets_read[index]))
        if key not in self._checked:
            checker, place = pack.fork(), self.place / "features_signature" / index
            expr = check_feature(checker, self.uhd.features_signature[index], place, self.uhd.categorical_encoding)
            self._checked[key] = expr, checker.faults
        return self._checked[key]

    def _first_with_scope_of(self, pack: Checker) -> Checker:
        self._met.append(pack)
        return next(each for each in self._met if each.scope == pack.scope)

    @lazy
    def _signature(self) -> list[Expression]:
        return [*map(expand, self.uhd.features_signature)]

    @lazy
    def _lets_read(self) -> list[set[str]]:
        return [set(re.findall(r"'\$let\.(\w+)", repr(written))) for written in self._signature]


def _as_score(value: object) -> float:
    if not isinstance(value, Real) or value != value:
        raise ModelError(f"the native function gave {value!r:.60}, which is not a number")
    return float(value)
