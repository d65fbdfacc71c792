"""Finding the text in a record of a corpus: a string, a row or a chat."""

import json
from collections.abc import Iterable
from typing import Any

FIELDS = ("text", "content", "messages", "conversations", "conversation")  # looked for in this order

_MESSAGE_FIELDS = (*FIELDS, "value")  # ShareGPT's messages are {"from": ..., "value": ...}
_WORDLESS_FIELDS = ("tool_calls", "function_call", "type")  # of a call, or of a part such as an image


def documents_in(record: Any, field: str | None, where: str) -> list[str]:
    """Return the texts of a record: one, or a column's if the record is a whole table.

    Args:
        record: A JSON value or a table's row.
        field: The field that holds the text; by default the first of ``FIELDS``.
        where: What errors call the record.

    Returns:
        The texts. That of a chat is its messages' texts, one after the other.
    """
    if not isinstance(record, dict):
        return [_text_of(record, where)]
    names = text_fields(record, field)
    if not names:
        raise ValueError(no_field(where, field, record))
    value = _first_value(record, names)
    return [_text_of(cell, where) for cell in (value.values() if _is_column(value, record) else [value])]


def text_fields(names: Iterable[str], field: str | None) -> list[str]:
    """Return those of ``names`` that may hold the text, the likeliest first."""
    return _among(names, [field] if field else FIELDS)


def no_field(where: str, field: str | None, names: Iterable[str]) -> str:
    """Return the message for a record or table that has only these other fields."""
    return f"{where} must have a field {field or FIELDS[0]!r}, got {list(names)[:10]}; name one with --field"


def _among(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    spelled = {name.strip().lower(): name for name in names}
    return [spelled[key] for name in wanted if (key := name.strip().lower()) in spelled]


def _first_value(record: dict[str, Any], names: list[str]) -> Any:
    """Return the first that is not null, since a table gives each row the fields of all the others."""
    return next((record[name] for name in names if record[name] is not None), None)


def _is_column(value: Any, record: dict[str, Any]) -> bool:
    """Return whether ``record`` is ``{column: {row: cell}}``, as pandas writes by default."""
    return (
        isinstance(value, dict)
        and not _among(value, _MESSAGE_FIELDS)
        and all(isinstance(column, dict) and column.keys() == value.keys() for column in record.values())
    )


def _text_of(value: Any, where: str) -> str:
    if value is None or value != value:  # pandas has NaN for a missing text
        return ""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, list):
        return "\n".join(_text_of(item, where) for item in value)
    if not isinstance(value, dict):
        raise ValueError(f"{where} must hold text, got {value!r:.80}; name the text's field with --field")
    names = _among(value, _MESSAGE_FIELDS)
    if not names and not _among(value, _WORDLESS_FIELDS):
        raise ValueError(no_field(where, None, value))
    content = _first_value(value, names)
    if value.get("role") in ("tool", "function") and not isinstance(content, str | list | None):
        return json.dumps(content, ensure_ascii=False, default=str)  # a tool's result, as a model sees it
    return _text_of(content, where)
