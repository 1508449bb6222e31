"""Rebuild the built-in model: python scripts/train_built_in.py DATA

DATA has the corpora, whose terms all allow a shipped model to be trained on them: emodb/ as published, and a table.csv
in each of cremad_votes/, banglaser/, emogator/, harper/ and ordinary/. Calibration and the speaker baseline's
parameters are fitted to the scores of each corpus under a classifier that was trained without it.
"""

import hashlib
import json
import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas
from sklearn.preprocessing import StandardScaler

from emovote.api.arguments import read_corpora
from emovote.classifiers.discriminant import DiscriminantClassifier
from emovote.core.probability import fit_inverse_temperature, softmax
from emovote.evaluation.experiment import prepare_experiment
from emovote.evaluation.model_card import train_model
from emovote.evaluation.splits import NO_SPLIT, SplitOptions
from emovote.inference.baseline.fitting import SpeakerScores, fit_parameters, fit_thresholds
from emovote.inference.model import Model
from emovote.inference.serialization.model_file import get_built_in_model_path
from emovote.pipeline.resources import open_resources
from emovote.pipeline.variants import ORIGINAL
from emovote.recipes.loading import load_recipe

RECIPE_PATH = Path(__file__).with_name("built-in.toml")
# The default prior, in the model's class order. It is a design choice: disgust and fear are rare in conversation.
PRIOR = {"anger": 0.15, "disgust": 0.04, "fear": 0.04, "happiness": 0.12, "neutral": 0.5, "sadness": 0.15}
NEUTRAL_INDEX = list(PRIOR).index("neutral")
# (arousal, valence), from table 4 of Russell and Mehrabian (1977): angry, disgusted, fearful, happy and sad.
CLASS_POSITIONS = {
    "anger": (0.59, -0.51),
    "disgust": (0.35, -0.60),
    "fear": (0.60, -0.64),
    "happiness": (0.51, 0.81),
    "neutral": (0.0, 0.0),
    "sadness": (-0.27, -0.63),
}
ACTED_SOURCES = ("EMO-DB", "CREMA-D", "BanglaSER")
BURST_SOURCE = "EmoGator"
CONVERSATION_SOURCES = ("ami", "hkcancor", "Harper Valley")
# The thresholds predict these fractions of conversation as neutral, with an estimated and with a reference baseline.
# They are below 1 because conversation includes laughter.
CONVERSATION_NEUTRAL_RECALL, REFERENCE_NEUTRAL_RECALL = 0.88, 0.85
AUGMENTED_FRACTION = 0.33


@dataclass(frozen=True)
class SampledVariants:
    """Select each original segment, and for `AUGMENTED_FRACTION` of them one augmentation, by the segment's digest."""

    augmentations: tuple[str, ...]

    def select_variants(self, info):
        if int(info.digest[:8], 16) / 16**8 >= AUGMENTED_FRACTION:
            return (ORIGINAL,)
        return ORIGINAL, self.augmentations[int(info.digest[8:16], 16) % len(self.augmentations)]


def build_model(data_directory, *, excluded_source=None):
    """Return the trained model. Nothing is fitted to `excluded_source`."""
    recipe = load_recipe(RECIPE_PATH)
    with open_resources() as resources:
        corpora = read_training_corpora(data_directory, excluded_source)
        unaugmented_recipe = load_recipe(recipe, {"augment": []})
        experiment = prepare_experiment(corpora, unaugmented_recipe, resources, SplitOptions(NO_SPLIT))
        context = experiment.problem
        utterance_indices = np.arange(len(context.dataset.utterances))
        dataset = context.dataset.extract_subset(SampledVariants(recipe.augment), utterance_indices).preload()
        context = replace(
            context, recipe=load_recipe(context.recipe, {"augment": list(recipe.augment)}), dataset=dataset
        )
        stored = train_model(replace(experiment, problem=context))
        (voter,) = stored.fitted.voters.values()
        segments, scores = compute_held_out_scores(context, voter.estimator.alpha)
        # The least confident corpus sets the temperature: without a baseline, a new corpus may be as hard as that one.
        inverse_temperature = min(
            fit_inverse_temperature(scores[rows.index], rows.label.to_numpy())
            for source, rows in segments.groupby("source")
            if source in ACTED_SOURCES
        )
        fitted = stored.fitted.with_inverse_temperature(inverse_temperature / voter.estimator.sharpness_)
        parameters = fit_baseline(segments, softmax(inverse_temperature * scores))
        stored = replace(stored, fitted=fitted, prior=PRIOR).with_baseline_and_positions(parameters, CLASS_POSITIONS)
        return Model(stored, resources)


def compute_held_out_scores(context, alpha):
    """Return a table of the original speech segments, and the scores of a classifier trained without each `source`."""
    dataset = context.dataset
    (features,) = dataset.features.values()
    utterances = [dataset.utterances[index] for index in dataset.utterance_indices]
    segments = pandas.DataFrame(
        {
            "source": [utterance.columns["source"] for utterance in utterances],
            "group": [utterance.group for utterance in utterances],
            "speaker": [utterance.speaker for utterance in utterances],
            "label": context.y_true[dataset.utterance_indices],
            "seconds": dataset.seconds,
        }
    )
    is_scored = ~dataset.is_augmented & (segments.source != BURST_SOURCE).to_numpy()
    scores = np.full((len(segments), len(PRIOR)), np.nan)
    for source in segments.source[is_scored].unique():
        is_test = (segments.source == source).to_numpy()
        scaler, train = StandardScaler().fit(features[~is_test]), segments[~is_test]
        classifier = DiscriminantClassifier(alpha=alpha)
        classifier.fit(scaler.transform(features[~is_test]), train.label, train.group.to_numpy())
        scores[is_test] = scaler.transform(features[is_test]) @ classifier.coefficients_ + classifier.offsets_
    return segments[is_scored], scores


def fit_baseline(segments, probabilities):
    speakers_by_source = {}
    for (source, _), rows in segments.groupby(["source", "speaker"]):
        if (rows.label == NEUTRAL_INDEX).any():
            speaker = SpeakerScores(probabilities[rows.index], rows.seconds.to_numpy(), rows.label.to_numpy())
            speakers_by_source.setdefault(source, []).append(speaker)
    prior = np.array(list(PRIOR.values()))
    parameters = fit_parameters(list(speakers_by_source.values()), prior, NEUTRAL_INDEX)
    conversations = [speakers for source, speakers in speakers_by_source.items() if source in CONVERSATION_SOURCES]
    estimated, reference = (
        fit_thresholds(parameters, conversations, prior, neutral_recall)
        for neutral_recall in (CONVERSATION_NEUTRAL_RECALL, REFERENCE_NEUTRAL_RECALL)
    )
    return replace(estimated, reference_neutral_bias=reference.reference_neutral_bias)


def read_training_corpora(data_directory, excluded_source):
    """Each corpus is one group, so the classifier compares classes within it."""
    tables = {
        "EMO-DB": read_emodb(data_directory),
        "CREMA-D": read_cremad(data_directory),
        "BanglaSER": read_banglaser(data_directory),
        BURST_SOURCE: read_bursts(data_directory),
        # These two have no labels. As single-class groups, they only show the classifier which variation to ignore.
        "Harper Valley": sample_rows(read_table(data_directory / "harper"), ["speaker"], 12).assign(emotion="neutral"),
        "ordinary speech": sample_rows(read_ordinary_speech(data_directory), ["source"], 50),
    }
    corpora = []
    for name, table in tables.items():
        rows = table.assign(source=table.get("source", name))
        rows = rows[rows.emotion.isin(list(PRIOR)) & (rows.source != excluded_source)]
        if len(rows):
            (corpus,) = read_corpora([rows[["file", "speaker", "emotion", "source"]]], {}, data_directory)
            utterances = [replace(utterance, group=name) for utterance in corpus.utterances]
            corpora.append(replace(corpus, name=name, dataset_name=name, utterances=utterances))
    return corpora


def read_table(directory, file_name="table.csv"):
    table = pandas.read_csv(directory / file_name, dtype={"speaker": str})
    return table.assign(file=[str((directory / file).resolve()) for file in table.file])


def sample_rows(table, group_columns, row_count):
    """Return up to `row_count` rows per group, selected by a hash of the file name."""
    hashes = table.file.map(lambda file: hashlib.sha256(Path(file).name.encode()).hexdigest())
    return table.loc[hashes.sort_values().index].groupby(group_columns).head(row_count).sort_index()


def read_emodb(data_directory):
    (corpus,) = read_corpora([data_directory / "emodb"], {}, data_directory)
    rows = [(utterance.file, utterance.speaker, utterance.label) for utterance in corpus.utterances]
    return pandas.DataFrame(rows, columns=["file", "speaker", "emotion"])


def read_cremad(data_directory):
    """Sample the clips whose most frequent vote is the intended class."""
    table = read_table(data_directory / "cremad_votes").rename(columns={"intended": "emotion"})
    is_recognized = table.filter(like="votes_").idxmax(axis=1) == "votes_" + table.emotion
    return sample_rows(table[is_recognized], ["speaker", "emotion"], 2)


def read_banglaser(data_directory):
    """Sample more neutral clips than others, because the variance within a speaker is estimated from them."""
    table = read_table(data_directory / "banglaser")
    is_neutral = table.emotion == "neutral"
    return pandas.concat(
        [sample_rows(table[is_neutral], ["speaker"], 7), sample_rows(table[~is_neutral], ["speaker", "emotion"], 3)]
    )


def read_bursts(data_directory):
    """Sample laughter, crying and neutral bursts. The other classes' bursts lowered the accuracy on speech."""
    table = read_table(data_directory / "emogator")
    return sample_rows(table[table.emotion.isin(["happiness", "neutral", "sadness"])], ["emotion"], 100)


def read_ordinary_speech(data_directory):
    table = read_table(data_directory / "ordinary")
    speakers = [f"{source} {Path(file).stem}" for source, file in zip(table.source, table.file, strict=True)]
    return table.assign(emotion="neutral", speaker=speakers)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("emovote").setLevel(logging.DEBUG)
    model = build_model(Path(sys.argv[1]).resolve())
    model.save(get_built_in_model_path())
    print(json.dumps(model.card, indent=1))
