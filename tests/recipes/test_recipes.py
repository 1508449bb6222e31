import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL_OVERRIDES

from emovote import EmovoteError
from emovote.recipes.loading import format_recipe, list_built_in_recipes, load_recipe, load_stored_recipe, parse_value


def iter_dotted_keys(table, prefix=""):
    for key, value in table.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from iter_dotted_keys(value, f"{prefix}{key}.")


VALUES = st.recursive(
    st.integers() | st.floats() | st.booleans() | st.text(max_size=5) | st.sampled_from(["prosody", "pca", "*", "sum"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=2),
    max_leaves=4,
)


def test_every_built_in_recipe_has_test_overrides():
    assert set(list_built_in_recipes()) == set(SMALL_OVERRIDES)


@pytest.mark.parametrize("name", SMALL_OVERRIDES)
def test_a_resolved_recipe_round_trips_through_toml(name, tmp_path):
    (tmp_path / "r.toml").write_text(format_recipe(load_recipe(name)))
    assert load_recipe(tmp_path / "r.toml") == load_recipe(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_windows_encodings_and_newlines_are_accepted(tmp_path, encoding, newline):
    text = "# Für Ärger\n" + list_built_in_recipes()["classic"].read_text()
    (tmp_path / "classic.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_recipe(tmp_path / "classic.toml") == load_recipe("classic")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("inner_fold", 3, "Did you mean 'inner_folds'"),
        ("feature.prosody.steps", [], "Did you mean 'features'"),
        (
            "features.reduced.pca.treshold",
            0.5,
            "features.reduced: pca: Unknown option 'treshold'. Did you mean 'threshold'",
        ),
        ("features.reduced.pac.threshold", 0.5, "Unknown key 'pac'"),
        ("features.reduced.pca.threshold", 60, "threshold = 60 is refused"),
        ("features.supervector.base", "reduced", "its own base"),
        ("features.prosody.steps", ["zscore"], "cannot be the extractor here"),
        ("features.prosody.steps", ["mfcc", "zscore"], "takes vectors, but the preceding step 'mfcc' gives frames"),
        ("recognizers.prosody-pb.hidden", 3, "Did you mean 'prosody-bp'"),
        ("recognizers.prosody-bp.hiden", 3, "Did you mean 'hidden'"),
        ("recognizers.prosody-bp.classifier", "os.system", "Unknown component 'os.system'"),
        ("recognizers.prosody-bp.random_state", 3, "Set `seed`"),
        ("recognizers.prosody-svm.inner", "none", "learns from inner votes"),
        ("fusions.ann.rul", "sum", "Unknown key 'fusions.ann.rul'"),
        ("fusions.an.rule", "sum", "Did you mean 'ann'"),
        ("fusions.ann.voters", ["cnn"], "Unknown recognizer 'cnn'"),
        ("fusions.svm.weights", [1, 2, 3], "need 2 weights"),
        ("augment", ["phone"], "Did you mean 'telephone'"),
    ],
)
def test_an_error_names_the_invalid_key_or_value(key, value, message):
    with pytest.raises(EmovoteError, match=message):
        load_recipe("paper-ann", {key: value})


@given(st.sampled_from(sorted(iter_dotted_keys(load_recipe("paper-ann").to_dict()))), VALUES)
def test_any_override_round_trips_or_raises_a_user_error(tmp_path, key, value):
    try:
        recipe = load_recipe("paper-ann", {key: value})
    except EmovoteError as error:
        assert str(error).startswith("paper-ann: ")
    else:
        (tmp_path / "r.toml").write_text(format_recipe(recipe), "utf-8")
        assert list(load_recipe(tmp_path / "r.toml").recognizers) == list(recipe.recognizers)


def test_names_are_case_insensitive():
    overrides = {"recognizers.prosody-svm": {"features": "Prosody", "classifier": "SVM"}, "fusions.svm.rule": "Sum "}
    assert load_recipe("PAPER-ANN", overrides | {"features.reduced.base": "SUPERVECTOR"}) == load_recipe("paper-ann")


def test_shell_values_are_parsed():
    texts = ["0.8", "true", "linear", "[2, 3]", '["noise"]', "[noise,telephone]", "/my models/whisper"]
    assert list(map(parse_value, texts)) == [
        0.8,
        True,
        "linear",
        [2, 3],
        ["noise"],
        ["noise", "telephone"],
        "/my models/whisper",
    ]


def test_a_parsed_recipe_is_immutable():
    recipe = load_recipe("paper-ann")
    with pytest.raises(AttributeError):
        recipe.inner_folds = 2
    with pytest.raises(TypeError):
        recipe.recognizers["prosody-bp"].classifier.options["hidden"] = 1
    recipe.to_dict()["recognizers"].clear()
    assert recipe == load_recipe("paper-ann")


def test_expected_weights_match_by_name_and_apply_only_to_the_logistic_rule():
    voters = {"fusions.logistic.voters": ["prosody-ridge", "encoder-ridge"]}
    assert load_recipe("modern", voters).fusions["logistic"].weights == (1, 5)
    assert load_recipe("modern", {"fusions.logistic.rule": "median"}).fusions["logistic"].weights == "equal"
    with pytest.raises(EmovoteError, match="Did you mean 'encoder-ridge'"):
        load_recipe("modern", {"fusions.logistic.expected": {"encoder-rige": 2}})


@pytest.mark.parametrize(
    "name", ["corpus", "Track", "overlap", "p_x", "P_anger", "arousal", "valence_low", "text", "file"]
)
def test_a_reserved_recognizer_name_is_rejected_in_a_new_recipe(name):
    recognizer = {"features": "contours", "classifier": "ridge"}
    table = load_recipe("quick").to_dict() | {"recognizers": {name: recognizer}}
    for source, overrides in [(table, None), (load_recipe("quick"), {f"recognizers.{name}": recognizer})]:
        with pytest.raises(EmovoteError, match=f"'{name}' is reserved for a result column"):
            load_recipe(source, overrides)
    assert list(load_recipe(load_stored_recipe(table), {"segmenter.pause": 0.5}).recognizers) == [name]


@pytest.mark.parametrize(("option", "block_count"), [("neurons", 6), ("deviations", 3)])
def test_a_part_that_mixes_encoder_statistics_is_rejected(option, block_count):
    overrides = {f"features.encoder.encoder.{option}": True}
    with pytest.raises(EmovoteError, match=f"features.course: .* the course is part {block_count} of {block_count}"):
        load_recipe("best", overrides)
    course = {"number": block_count, "of": block_count}
    recipe = load_recipe("best", overrides | {"features.course.part": course})
    assert recipe.recognizers["course-ridge"].chain[1].options == course


MANY_RECOGNIZERS = {f"recognizer-{index}": {"features": "contours", "classifier": "ridge"} for index in range(201)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"recognizers": MANY_RECOGNIZERS}, "recognizers has 201 entries, and the limit is 200"),
        (
            {"recognizers": dict(list(MANY_RECOGNIZERS.items())[:200]), "fusions": {"a": {"voters": ["x" * 5000]}}},
            "Unknown recognizer",
        ),
        ({"inner_folds": list(range(5000))}, "valid integer"),
        ({"recognizers.contours-ridge.alpha": "x" * 5000}, "valid number"),
        ({"fusions": {"a": {"weights": [1.0] * 5000}}}, "need 1 weights"),
        ({"features.contours.zscore": [0] * 5000}, "table of options"),
        ({"x" * 5000: 1}, "Unknown key"),
    ],
)
def test_an_error_about_a_large_value_is_short_and_names_the_cause(overrides, expected):
    with pytest.raises(EmovoteError, match=expected) as error:
        load_recipe("quick", overrides)
    assert len(str(error.value)) < 800
