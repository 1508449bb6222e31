"""The representations of a result: a one-line repr, HTML for notebooks, and DataFrames."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from emovote.core.errors import EmovoteError
from emovote.core.text import format_list, truncate_text

if TYPE_CHECKING:
    import pandas

Records = Sequence[Mapping[str, Any]]
_MAX_HEADLINE_LENGTH = 300
_MAX_HTML_ROWS = 30


class DisplayMixin:
    """Derives `__repr__`, `_repr_html_` and `to_frame` from a subclass's headline and tables."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `dataclass` replaces an inherited repr with one of every field, but leaves a class's own alone.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def _format_headline(self) -> str:
        """Return a one-line description with the main score."""
        raise NotImplementedError

    def _build_tables(self) -> Mapping[str, Records]:
        """Return the tables by name, the main one first. Each has one dict of unrounded values per row."""
        raise NotImplementedError

    def to_frame(self, table: str | None = None) -> "pandas.DataFrame":
        """Return one of the result's tables.

        Parameters
        ----------
        table : str, optional
            The name of the table. The default is the main table.

        Returns
        -------
        pandas.DataFrame
            The table, with unrounded numbers.
        """
        import pandas

        tables = self._build_tables()
        if table is None:
            table = next(iter(tables))
        if table not in tables:
            raise EmovoteError(f"There is no table '{table}' here. The tables are: {format_list(tables)}.")
        return pandas.DataFrame(list(tables[table]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {truncate_text(self._format_headline(), _MAX_HEADLINE_LENGTH)}>"

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(index=False, border=0, max_rows=_MAX_HTML_ROWS, float_format="{:.3f}".format)
        calls = ", ".join(f"<code>.to_frame({escape(repr(name))})</code>" for name in self._build_tables())
        # The classes keep Jupyter from setting a label with dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{type(self).__name__}</b>: {escape(self._format_headline())}</p>{table}<p>DataFrames: "
            f"{calls}</p></div>"
        )
