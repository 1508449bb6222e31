"""Natural-language descriptions of a run's fusions, metrics and paired tests, for the report and its methods."""

from collections.abc import Sequence
from typing import NamedTuple

from emovote.analysis.significance import Difference
from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.evaluation.run import Run
from emovote.recipes.recipe import AdaptedFusionConfig, FusionConfig, Recipe
from emovote.report.tables import format_score_interval, select_headline_scores
from emovote.tasks import Task

_RULE_TITLES = {
    "sign": "a sign vote",
    "sum": "the sum rule",
    "product": "the product rule",
    "borda": "a Borda count",
    "max": "the maximum rule",
    "median": "the median",
    "logistic": "logistic fusion",
    "greedy": "greedy ensemble selection",
    "mean": "the mean",
    "stacking": "non-negative stacking",
}
_RULE_DEFINITIONS = {
    "sign": "Plurality voting: each voter predicts one class, and the class with the most votes wins.",
    "sum": "The class with the highest mean probability wins.",
    "product": "The class with the highest geometric mean of the probabilities wins.",
    "borda": "Each voter gives a class a point for every class that it ranks lower, and the most points win.",
    "max": "The class with the single highest probability wins.",
    "median": "The median of the voters' outputs, for each class or target.",
    "logistic": (
        "The voters' log probabilities are summed, with a weight per voter and a bias per class that are fitted "
        "on the inner folds."
    ),
    "greedy": "The mean probabilities of voters that are selected one by one to minimize the inner folds' log loss.",
    "mean": "The voters' predictions are averaged.",
    "stacking": "The predictions are summed with non-negative weights, fitted per target on the inner folds.",
}
_WEIGHTINGS = {
    "equal": "equal weights",
    "accuracy": "weights equal to the voters' UAR on the inner folds",
    "log-odds": "weights equal to the log odds of the voters' UAR on the inner folds",
    "fitted": "weights fitted on the inner folds",
}
_UNWEIGHTED_RULES = ("max", "median", "logistic", "greedy", "stacking")
_RULES_WITH_TIES = ("sign", "borda")  # under the other rules, ties are negligibly rare
_COMMON_TERMS = {
    "the decision": "The system whose predictions are final: the recipe's first fusion.",
    "best-single": "In each fold, the recognizer with the best score on that fold's inner folds.",
    "inner folds": "A nested cross-validation of a fold's training set. Voters are ranked and weighted only on it.",
}
_TASK_TERMS = {
    "classes": {
        "UAR": "The unweighted average recall, or balanced accuracy: the mean of the classes' recalls.",
        "macro-F1": "The mean of the classes' F1 scores.",
    },
    "numbers": {
        "CCC": (
            "The concordance correlation coefficient, averaged over the targets. It is 1 if the predictions equal the "
            "ratings; unlike Pearson's r, it falls if they are shifted or scaled."
        ),
        "MAE": "The mean absolute error, on the scale of the ratings.",
        "margin": "The half-width of a prediction interval, estimated from the inner folds' errors.",
        "scale correction": "Every fusion ends with a linear map per target, fitted on inner folds to undo shrinkage.",
    },
}


class KeyResult(NamedTuple):
    """One question at the top of the report."""

    question: str
    conclusion: str
    evidence: str


def summarize_key_results(run: Run, recipe: Recipe, differences: Sequence[Difference]) -> list[KeyResult]:
    """Name the decision, then state the result of each of the run's default paired tests, `differences`."""
    ordered = sorted(differences, key=lambda difference: difference.second != BEST_SINGLE)
    return [_describe_decision(run, recipe), *(_describe_difference(run, difference) for difference in ordered)]


def build_glossary(task: Task, recipe: Recipe, rules: Sequence[str]) -> dict[str, str]:
    """Define the report's terms. `rules` are those of the ensemble explorer; without any, no fusion is defined."""
    plans = recipe.fusions if rules else {}
    fusions = {f"fusion:{name}": f"It is {describe_fusion(task, plan)}." for name, plan in plans.items()}
    rule_terms = {f"the rule {rule}": _RULE_DEFINITIONS[rule] for rule in rules}
    return fusions | rule_terms | _COMMON_TERMS | _TASK_TERMS[task.kind]


def describe_fusion(task: Task, plan: FusionConfig, voters: str = "") -> str:
    """Describe the rule, voters, weights and tie-breaking as applied to `task`. `voters` replaces the voters' names."""
    fusion = task.build_fusion_from_config(plan)
    voters = voters or join_with_and(plan.voters)
    if plan.best_per_features:
        voters = f"the best {plan.best_per_features} of each feature set among {voters}, selected on the inner folds"
    clauses = [f"{_RULE_TITLES[fusion.rule]} over {voters}"]
    if fusion.rule not in _UNWEIGHTED_RULES:
        clauses.append(f"with {_describe_weights(fusion.weights)}")
    elif not isinstance(fusion.weights, str):
        clauses.append(f"with a prior centered on {_describe_weights(fusion.weights)}")
    if isinstance(plan, AdaptedFusionConfig):
        clauses.append("with a prior under which the base model has as much weight as all other voters together")
    if fusion.rule in _RULES_WITH_TIES:
        clauses.append(f"where ties are broken by {_describe_tie_breaker(plan)}")
    return ", ".join(clauses)


def join_with_and(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def _describe_weights(weights: str | Sequence[float]) -> str:
    if isinstance(weights, str):
        return _WEIGHTINGS[weights]
    return f"the weights {join_with_and([f'{weight:g}' for weight in weights])}"


def _describe_tie_breaker(plan: FusionConfig) -> str:
    if plan.ties == "listed":
        return "the first listed voter that predicts a tied class"
    metric = "accuracy" if plan.rank_by == "accuracy" else "UAR"
    return f"the voter with the best {metric} on the inner folds that predicts a tied class"


def _describe_decision(run: Run, recipe: Recipe) -> KeyResult:
    question, plan = "Which system decided?", next(iter(recipe.fusions.values()))
    if len(run.recognizers) == 1:
        return KeyResult(question, f"{run.recognizers[0]}.", "It is the only recognizer, so no fusion is compared.")
    rule = _RULE_TITLES[run.task.resolve_rule(plan.rule)]
    if plan.best_per_features:
        fusion = f"{rule} over the best {plan.best_per_features} of each feature set"
    else:
        fusion = f"{rule} over {len(plan.voters)} recognizers" if len(plan.voters) > 1 else f"{plan.voters[0]} alone"
    return KeyResult(question, f"{run.fusions[0]}.", f"It is {fusion}, specified by the recipe in advance.")


def _describe_difference(run: Run, difference: Difference) -> KeyResult:
    first, second = difference.first, difference.second
    if second == BEST_SINGLE:
        question = "Did the fusion beat the best single recognizer?"
        conclusions = {first: "Yes.", second: "No, it did worse.", None: "Not significantly."}
    elif (first, second) == ("fusion:ann", "fusion:svm"):
        question = "Did ANN or SVM fusion win?"
        conclusions = {first: "ANN fusion.", second: "SVM fusion.", None: "No significant difference."}
    else:
        question = f"Did {first} or {second} win?"
        conclusions = {first: f"{first}.", second: f"{second}.", None: "No significant difference."}
    conclusion = conclusions[difference.winner] if difference.interval else f"Too few {run.resampling_unit} to test."
    return KeyResult(question, conclusion, _format_evidence(run, difference))


def _format_evidence(run: Run, difference: Difference) -> str:
    task = run.task
    first, second = (
        task.format_score(select_headline_scores(task, run.metrics["systems"][system])[task.score_key])
        for system in (difference.first, difference.second)
    )
    metric = f"Mean {task.score_name}" if len(run.repeats) > 1 else task.score_name
    scores = f"{metric} {first} against {second}, a difference of {task.format_score(difference.difference, '+')}"
    if difference.interval is None:
        return f"{scores}."
    p_value = "p < 0.001" if difference.p < 0.001 else f"p = {difference.p:.3f}"
    return f"{scores} (95% interval {format_score_interval(task, difference.interval, '+')}, {p_value})."
