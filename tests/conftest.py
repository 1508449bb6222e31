import csv
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from support import SHARED_DATA, SMALL_OVERRIDES, add_ratings, read_csv, write_table

import emovote
from emovote.corpus.datasets.synthetic import make_synthetic_corpus

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Test workers share the cores, and torch's threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """Mark tests by what they need, so that a marker cannot be forgotten."""
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.real_data)
        if item.path.parent.name == "browser":
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMOVOTE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMOVOTE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Synthetic speech: 4 speakers x 4 classes x 4 sentences. Do not change its files."""
    return make_synthetic_corpus(tmp_path_factory.mktemp("corpus"), speaker_count=4)


@pytest.fixture
def rows(table):
    with table.open() as file:
        return [
            row | {"file": str(table.parent / row["file"]), "fold": row["speaker"][-1]} for row in csv.DictReader(file)
        ]


@pytest.fixture
def own_table(table, tmp_path):
    """A copy of the corpus that a test may damage."""
    return shutil.copytree(table.parent, tmp_path / "corpus") / table.name


@pytest.fixture(scope="session")
def speech(table):
    return table.parent / "male1_anger_0.wav"


@pytest.fixture(scope="session")
def ann_run(table, tmp_path_factory):
    return emovote.evaluate(table, tmp_path_factory.mktemp("runs") / "ann", config="paper-ann", jobs=1)


@pytest.fixture(scope="session")
def model_file(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "classic.emovote"
    emovote.train(table, path, overrides=SMALL_OVERRIDES["classic"], jobs=1)
    return path


@pytest.fixture(scope="session")
def rated_table(table, tmp_path_factory):
    """The synthetic corpus with the columns arousal and valence."""
    rows = [row | {"file": str(table.parent / row["file"])} for row in read_csv(table)]
    return write_table(tmp_path_factory.mktemp("rated") / "rated.csv", add_ratings(rows))


@pytest.fixture(scope="session")
def ratings_run(rated_table):
    return emovote.evaluate(rated_table, target="arousal,valence", overrides=SMALL_OVERRIDES["classic"], jobs=1)


@pytest.fixture(scope="session")
def ratings_model_file(rated_table, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "ratings.emovote"
    emovote.train(rated_table, path, target="arousal,valence", overrides=SMALL_OVERRIDES["classic"], jobs=1)
    return path


@pytest.fixture(scope="session")
def shared():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real corpora in ../shared/data are not here")
    return SHARED_DATA
