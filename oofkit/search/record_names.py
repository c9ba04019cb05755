"""Explain the parts of the names that a search gives its records. It imports no library."""

import re

from oofkit.store.records import PredictionRecord

PART_DESCRIPTIONS = {
    "plain": "the columns as they are",
    "encoded": "features: target encodings",
    "values": "features: target encodings, also of the numbers with irregular effects",
    "additive": "features: those of values, and an additive model's scores",
    "derived": "features: arithmetic combinations of columns",
    "crossed": "features: target encodings and crosses",
    "rich": "features: target encodings, crosses and arithmetic combinations",
    "scored": "features: target encodings, crosses and an additive model's scores",
    "full": "features: those of rich, an additive model's scores and imputations",
    "paired": "features: target encodings of all pairs, and an additive model's scores",
    "numbers": "features: target encodings of numbers too, and crosses",
    "digits": "features: target encodings, and more crosses, also of digits and roundings",
    "original": "features: those of scored, and target means from the original dataset",
    "ids": "features: integer ids as categories",
    "pairs": "features: target encodings of the categories and of their pairs",
    "ngrams": "features: word and character n-grams of the text",
    "text": "features: a linear model's cross-fitted scores of the text's n-grams",
    "embedded": "features: pretrained sentence embeddings of the text",
    "quick": "a high learning rate, for an early result",
    "random": "randomized split thresholds",
    "shallow": "trees of 12 leaves",
    "small": "a smaller model, for an early result",
    "stumps": "trees of depth 2",
    "deep": "larger trees",
    "wide": "a wider network, with strong weight decay",
    "log": "fitted on the logarithm of the target",
    "binned": "fitted on the target's values or quantile bins as classes",
    "two-part": "the probability of an event, times the risk score given an event",
    "cox": "fitted on Cox's partial likelihood",
    "aft": "fitted on an accelerated failure time likelihood",
    "regularized": "a strong penalty, for many columns",
    "unweighted": "n-grams without naive Bayes weights",
    "lags": "features: lags of the target",
    "residual": "boosted from the seasonal linear model's forecast",
    "boosted": "boosted from the predictions of mlp-small",
    "differences": "predicts the change since the last season",
    "flat": "no trend",
    "longer": "repeated with a longer time limit",
    r"rows(\d+)": "each fold is fitted on at most {} rows",
    r"cols(\d+)": "each fold is fitted on the {} columns most correlated with the target",
    r"\+(\d+)": "some parameters were redrawn at random, with seed {}",
}
"""The meaning of each pattern. A regular expression's groups fill the description."""


def explain_record_name(record: PredictionRecord) -> dict[str, str]:
    """Return the meaning of each part of a search record's name, or {} for another record."""
    suffix = record.name.removeprefix(record.method)
    if not record.candidate.get("time_limit_seconds") or suffix == record.name:
        return {}
    explanations = {record.method: "the model"}
    for part in re.findall(r"\+\d+|two-part|[^-+]+", suffix):
        for pattern, description in PART_DESCRIPTIONS.items():
            if match := re.fullmatch(pattern, part):
                explanations[part] = description.format(*match.groups())
    return explanations
