"""How results are displayed in a terminal, in a notebook and as DataFrames."""

from dataclasses import dataclass

import pytest

from emovote import EmovoteError
from emovote.core.display import DisplayMixin


@dataclass(frozen=True)
class Result(DisplayMixin):
    name: str
    scores: list

    def _format_headline(self):
        return f"{self.name} wins"

    def _build_tables(self):
        return {"scores": [{"system": self.name, "uar": score} for score in self.scores], "empty": []}


def test_a_result_has_a_short_repr_however_large_it_is():
    assert repr(Result("a\nb", [0.5] * 10_000)) == "<Result: a b wins>"
    assert len(repr(Result("x" * 10_000, []))) < 400


def test_a_result_gives_dataframes_of_unrounded_numbers():
    assert Result("a", [1 / 3]).to_frame().to_dict("records") == [{"system": "a", "uar": 1 / 3}]
    assert Result("a", []).to_frame("empty").empty
    with pytest.raises(EmovoteError, match="The tables are: scores, empty"):
        Result("a", []).to_frame("folds")


def test_a_notebook_gets_short_html_in_which_names_stay_text():
    html = Result("<script>", [0.5] * 10_000)._repr_html_()
    assert "<script>" not in html
    assert "<td>&lt;script&gt;</td>" in html
    assert len(html) < 5000
