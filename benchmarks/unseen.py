"""The built-in model on speech that it was not trained on. A rejected clip counts as an error.

Parts:
  joined       recordings of 7 neutral and 3 emotional clips of one speaker, once per seed
  throughout   recordings of 8 clips of one emotion, once per seed
  settings     the joined recordings of the first seed under other settings, and as a stream
  calls        false alarms on telephone calls
  meetings     false alarms on AMI, with a model that is retrained without it; this needs the training corpora
  reference    clips predicted against 3 neutral clips of their speaker
  clips        single clips: labels, confidence, arousal and valence
  degraded     single clips through a simulated telephone line and in synthetic noise
"""

import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas
from common import build_parser, print_header, print_row
from scipy import signal
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import roc_auc_score

import emovote
from emovote.audio import load_audio
from emovote.report.tables import format_percent
from emovote.tasks.classification.metrics import compute_calibration_error, compute_recall_interval

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from train_built_in import build_model, read_ordinary_speech, read_table, sample_rows

SAMPLING_RATE = 16000
GAP_SECONDS = 0.8
EMOTIONS = ("anger", "happiness", "sadness")
JOINED_CORPORA = ("EmoTale", "EMOVO")
CLIP_CORPORA = ("RAVDESS", "EmoTale", "EMOVO", "URDU")
RAVDESS_LABELS = {"01": "neutral", "03": "happiness", "04": "sadness", "05": "anger", "06": "fear", "07": "disgust"}
SETTINGS = {"default": {}, "`--baseline none`": {"baseline": "none"}, "`--prior equal`": {"prior": "equal"}}
REFERENCE_CLIP_COUNT = 3
DEGRADED_CLIP_COUNT = 15
MIN_CONFIDENCES = (0, 0.4, 0.6)
HIGH_CONFIDENCE = 0.8


def compute_recalls(table):
    return (table.predicted == table.emotion).groupby(table.emotion.to_numpy()).mean()


def compute_uar(table):
    return compute_recalls(table).mean()


def format_percents(fractions):
    return ["" if np.isnan(fraction) else format_percent(fraction) for fraction in fractions]


def predict_timeline(model, samples, **options):
    return model.predict((samples, SAMPLING_RATE), timeline=True, **options)


def predict_stream(model, samples):
    session = model.listen(SAMPLING_RATE)
    return [*session.feed(samples), *session.close()]


def label_joined_clips(files, predict):
    """Join the files, and return for each the label of the segment that overlaps it most, or None."""
    clips = [np.pad(load_audio(file), (0, round(GAP_SECONDS * SAMPLING_RATE))) for file in files]
    boundaries = np.cumsum([0, *map(len, clips)]) / SAMPLING_RATE
    segments = [segment for segment in predict(np.concatenate(clips)) if segment.label]
    labels = []
    for start, end in zip(boundaries[:-1], boundaries[1:] - GAP_SECONDS, strict=True):
        overlaps = [min(end, segment.end) - max(start, segment.start) for segment in segments]
        labels.append(segments[np.argmax(overlaps)].label if max(overlaps, default=0) > 0 else None)
    return labels


def score_recordings(table, predict, seed, *, neutral_count=7, emotion_count=3, emotions=EMOTIONS):
    """Return the recalls over one recording per speaker and emotion. A speaker with too few clips contributes all."""
    rng, recordings = np.random.default_rng(seed), []
    for _, clips in table.groupby("speaker"):
        for emotion in emotions:
            counts = {"neutral": neutral_count, emotion: emotion_count}
            indices = [rng.permutation(clips.index[clips.emotion == label])[:count] for label, count in counts.items()]
            selected = clips.loc[rng.permutation(np.concatenate(indices))]
            recordings.append(selected.assign(predicted=label_joined_clips(selected.file, predict)))
    return compute_recalls(pandas.concat(recordings))


def print_label_fractions(setting, model, predictions):
    labels = np.array([prediction.label for prediction in predictions if prediction.label])
    print_row(setting, len(labels), *(format_percent(np.mean(labels == label)) for label in model.classes))


def simulate_telephone(samples, rng):
    """Simulate a landline: 300 to 3400 Hz, at 8 kHz, in 8-bit mu-law."""
    band = signal.butter(4, (300, 3400), "bandpass", fs=8000, output="sos")
    narrow = signal.sosfilt(band, signal.resample_poly(samples, 1, 2))
    codes = np.rint(127 * np.log1p(255 * np.abs(narrow) / (2 * np.abs(narrow).max())) / np.log(256))
    return np.sign(narrow) * np.expm1(codes / 127 * np.log(256)) / 255, 8000


def add_pink_noise(samples, rng):
    """Add synthetic pink noise at a signal-to-noise ratio of 10 dB."""
    white = np.fft.rfft(rng.standard_normal(len(samples)))
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SAMPLING_RATE)
    pink = np.fft.irfft(white / np.sqrt(np.maximum(frequencies_hz, 50)), len(samples))
    return samples + pink / pink.std() * samples.std() / np.sqrt(10), SAMPLING_RATE


class Benchmark:
    """Each `report_*` method prints the tables of one part."""

    def __init__(self, model, data_directory, seeds):
        self.model, self.data_directory, self.seeds = model, data_directory, seeds
        self.predict_clips = cache(self._predict_clips)

    def read_corpus(self, name):
        directory = self.data_directory / name.lower()
        if name != "RAVDESS":
            return read_table(directory)
        fields_by_file = {str(path): path.stem.split("-") for path in sorted(directory.rglob("03-*"))}
        rows = [
            (file, fields[6], RAVDESS_LABELS.get(fields[2]), "male" if int(fields[6]) % 2 else "female")
            for file, fields in fields_by_file.items()
        ]
        return pandas.DataFrame(rows, columns=["file", "speaker", "emotion", "gender"]).dropna()

    def select_model_classes(self, table):
        return table[table.emotion.isin(self.model.classes)]

    def score_corpora(self, predict, seed, **composition):
        recalls = {
            name: score_recordings(self.read_corpus(name), predict, seed, **composition) for name in JOINED_CORPORA
        }
        return pandas.DataFrame(recalls).T

    def print_recalls_over_seeds(self, title, labels, **composition):
        predict = partial(predict_timeline, self.model)
        recalls = np.array([self.score_corpora(predict, seed, **composition)[labels] for seed in self.seeds])
        print_header(title, *labels)
        for name, corpus_recalls in zip(JOINED_CORPORA, recalls.mean(0), strict=True):
            print_row(name, *format_percents(corpus_recalls))
        means = recalls.mean(1)
        print_row("Mean", *format_percents(means.mean(0)))
        print_row(
            "Range over seeds",
            *(f"{format_percent(values.min())} to {format_percent(values.max())}" for values in means.T),
        )

    def report_joined(self):
        self.print_recalls_over_seeds("Recall, 7 neutral and 3 emotional clips", ["neutral", *EMOTIONS])

    def report_throughout(self):
        emotions = ["anger", "sadness"]
        self.print_recalls_over_seeds(
            "Recall, 8 emotional clips", emotions, neutral_count=0, emotion_count=8, emotions=emotions
        )

    def report_settings(self):
        labels = ["neutral", *EMOTIONS]
        predictors = {
            setting: partial(predict_timeline, self.model, **options) for setting, options in SETTINGS.items()
        }
        print_header(f"Mean recall, seed {self.seeds[0]}", *labels)
        for setting, predict in (predictors | {"default, as a stream": partial(predict_stream, self.model)}).items():
            print_row(setting, *format_percents(self.score_corpora(predict, self.seeds[0])[labels].mean()))

    def report_calls(self):
        directory = self.data_directory / "harper"
        files = list(read_table(directory, "calls.csv").file)
        print_header("Harper Valley calls", "Segments", *self.model.classes)
        for setting, options in (SETTINGS | {"`--turns`": {"turns": directory / "calls.rttm"}}).items():
            print_label_fractions(setting, self.model, self.model.predict(files, timeline=True, **options))
        mixed = [segment for file in files for segment in predict_timeline(self.model, load_audio(file))]
        print_label_fractions("default, mixed to mono", self.model, mixed)

    def report_meetings(self):
        model = build_model(self.data_directory, excluded_source="ami")
        files = list(read_ordinary_speech(self.data_directory).query("source == 'ami'").file)
        turns = self.data_directory / "ordinary" / "ami" / "turns.rttm"
        print_header("AMI, excluded from training", "Segments", *model.classes)
        for setting, options in (SETTINGS | {"`--turns`": {"turns": turns}}).items():
            print_label_fractions(setting, model, model.predict(files, timeline=True, **options))

    def predict_with_reference(self, name):
        """Predict each speaker's other clips against `REFERENCE_CLIP_COUNT` of the speaker's neutral clips."""
        rng, results = np.random.default_rng(self.seeds[0]), []
        table = self.select_model_classes(self.read_corpus(name))
        # A reference must have speech, so the clips that the model rejects cannot be part of one.
        is_candidate = (table.emotion == "neutral") & self.predict_clips(name).predicted[table.index].notna()
        for _, clips in table.groupby("speaker"):
            candidates = rng.permutation(clips.index[is_candidate[clips.index]])
            if len(candidates) > REFERENCE_CLIP_COUNT:
                reference = clips.loc[candidates[:REFERENCE_CLIP_COUNT]]
                test = clips.drop(reference.index)
                predictions = self.model.predict(list(test.file), baseline=list(reference.file))
                results.append(test.assign(predicted=[prediction.label for prediction in predictions]))
        return pandas.concat(results)

    def report_reference(self):
        tables = {name: self.predict_with_reference(name) for name in ("RAVDESS", "EmoTale", "EMOVO", "EmotionTTS")}
        self.print_recalls(f"{REFERENCE_CLIP_COUNT} `--baseline` clips", tables)
        coraa = self.predict_with_reference("CORAA")
        print(f"\nCORAA: {format_percent(compute_uar(coraa))}% of {len(coraa)} neutral clips are predicted as neutral.")

    def _predict_clips(self, name, prior=None):
        """Return the corpus's table with each clip's prediction. A rejected clip has missing values."""
        table = self.read_corpus(name)
        predictions = self.model.predict(list(table.file), prior=prior)
        probabilities = pandas.DataFrame([prediction.probabilities for prediction in predictions], table.index)
        values = pandas.DataFrame([prediction.values for prediction in predictions], table.index)
        table = table.assign(predicted=[prediction.label for prediction in predictions])
        return table.join([probabilities, values.add_prefix("predicted_")])

    def print_recalls(self, title, tables):
        print_header(title, "Clips", "UAR", *self.model.classes)
        recalls = pandas.DataFrame(
            {name: compute_recalls(table) for name, table in tables.items()}, self.model.classes
        ).T
        for name, table in tables.items():
            print_row(name, len(table), format_percent(compute_uar(table)), *format_percents(recalls.loc[name]))
        print_row("Mean", "", format_percent(recalls.mean(axis=1).mean()), *format_percents(recalls.mean()))

    def report_clips(self):
        equal = {name: self.select_model_classes(self.predict_clips(name, "equal")) for name in CLIP_CORPORA}
        self.print_recalls("`--prior equal`", equal)
        self.print_uncertainty(equal)
        self.print_recalls(
            "Default", {name: self.select_model_classes(self.predict_clips(name)) for name in CLIP_CORPORA}
        )
        print_header("Angry, happy or sad", "Clips", f"Neutral at {HIGH_CONFIDENCE:.0%} or more")
        for name in ("EmoTale", "EMOVO", "EmotionTTS"):
            table = self.predict_clips(name).query("emotion in @EMOTIONS")
            print_row(name, len(table), format_percent(np.mean(table.neutral >= HIGH_CONFIDENCE)))
        coraa, emotale, baved = (
            self.predict_clips(name).dropna(subset="predicted") for name in ("CORAA", "EmoTale", "BAVED")
        )
        print_header("Measure", "Clips", "Value")
        auc = roc_auc_score(coraa.emotion == "neutral", coraa.neutral)
        print_row("CORAA: ROC AUC for non-neutral", len(coraa), f"{auc:.3f}")
        for target in ("arousal", "valence"):
            correlation = pearsonr(emotale[target], emotale[f"predicted_{target}"]).statistic
            print_row(f"EmoTale: Pearson's r for {target}", len(emotale), f"{correlation:.3f}")
        correlation = spearmanr(baved.arousal, baved.predicted_arousal).statistic
        print_row("BAVED: Spearman's rho for arousal", len(baved), f"{correlation:.3f}")

    def print_uncertainty(self, tables):
        classes = self.model.classes
        thresholds = [f"At {threshold}" for threshold in MIN_CONFIDENCES]
        print_header("`--prior equal`", "95% interval", "Women", "Men", "Calibration error", *thresholds)
        for name, table in tables.items():
            labels, probabilities = table.emotion.map(classes.index).to_numpy(), table[classes].to_numpy()
            is_correct, is_predicted = (table.predicted == table.emotion).to_numpy(), table.predicted.notna().to_numpy()
            interval = compute_recall_interval(labels, is_correct, np.unique(table.speaker, return_inverse=True)[1])
            selections = [probabilities.max(1) >= threshold for threshold in MIN_CONFIDENCES]
            print_row(
                name,
                " to ".join(map(format_percent, interval)),
                *(format_percent(compute_uar(table[table.gender == gender])) for gender in ("female", "male")),
                format_percent(compute_calibration_error(labels[is_predicted], probabilities[is_predicted])["error"]),
                *(f"{format_percent(is_correct[rows].mean())} ({100 * rows.mean():.0f})" for rows in selections),
            )

    def report_degraded(self):
        print_header("UAR with `--prior equal`", "Clips", "Original", "Telephone", "Noise at 10 dB")
        for name in ("RAVDESS", *JOINED_CORPORA):
            table = sample_rows(self.select_model_classes(self.read_corpus(name)), ["emotion"], DEGRADED_CLIP_COUNT)
            conditions = [list(table.file)]
            for degrade in (simulate_telephone, add_pink_noise):
                rng = np.random.default_rng(self.seeds[0])
                conditions.append([degrade(load_audio(file), rng) for file in table.file])
            labels = [[row.label for row in self.model.predict(inputs, prior="equal")] for inputs in conditions]
            print_row(
                name, len(table), *(format_percent(compute_uar(table.assign(predicted=column))) for column in labels)
            )


if __name__ == "__main__":
    parts = ["joined", "throughout", "settings", "calls", "meetings", "reference", "clips", "degraded"]
    parser = build_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="they select and order the clips")
    options = parser.parse_args()
    benchmark = Benchmark(emovote.load(), options.data, options.seeds)
    for part in options.parts:
        getattr(benchmark, f"report_{part}")()
