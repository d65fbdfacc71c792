"""Writes docs/api.md from the docstrings: ``make docs``. The source is read, not imported."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
INTERNAL = (  # despite their __all__
    "sparse_attn.cache",
    "sparse_attn.modules",
    "sparse_attn.reference",
    "sparse_attn.triton_kernels.launchers",
)
INTERNAL_MEMBERS = {  # of public classes: what only the package's own modules call
    "Attention": "identity stamp",
    "Batch": "check_tokens tiled",
    "Blocks": "to_slots windows",
    "Buffers": "claim fetch guard invalidate rebuild",
    "Curve": "threshold_for",
    "FixedBudget": "choose dense_up_to list_shape",
    "GQAAttention": "store",
    "Gate": "check_fits guess_threshold layer_for samples samples_at threshold_for",
    "GateLayer": "stamp store_codes update",
    "GrowingPlanner": "hide next_position windows",
    "Indexer": "keys prepare queries",
    "IndexerSelector": "best",
    "Selector": "arrange chunk_size entries select",
    "SequencePool": "attach checkpoints commit open_step plan",
    "SparseMLA": "absorb keys open_aux_loss query_heads up_projection",
    "StaticPlanner": "next_position",
    "Strata": "merge repeat",
}
HEADER = "# API reference\n\n<!-- Made from the docstrings by `make docs`. Edit those, not this page. -->"
LINE_LENGTH = 100
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
LIST_TITLES = {"parameters": "Args", "attributes": "Attributes", "raises": "Raises"}


def public_names(root: Path = ROOT) -> dict[griffe.Module, list[Any]]:
    """Return each public module's ``__all__``. What several export stands with the first."""
    package = griffe.load(
        "sparse_attn",
        search_paths=[root],
        try_relative_path=False,
        allow_inspection=False,
        docstring_parser="google",
        docstring_options={"warnings": False, "returns_multiple_items": False, "returns_named_value": False},
    )
    names: dict[griffe.Module, list[Any]] = {}
    seen = set()
    for module in sorted(_modules(package), key=lambda module: module.path.count(".")):
        for name in module.exports or []:
            member = module[str(name)]
            if member.is_module:  # griffe prefers a module to the function that shares its name
                member = member[member.name]
            if module.path not in INTERNAL and member.canonical_path not in seen:
                seen.add(member.canonical_path)
                names.setdefault(module, []).append(member)
    return names


def render(names: dict[griffe.Module, list[Any]]) -> str:
    """Return the page."""
    contents = [f"- [`{module.path}`](#{module.path.replace('.', '')})" for module in names]
    parts = [HEADER, "\n".join(contents)]
    public = {member.canonical_path for members in names.values() for member in members}
    for module, members in names.items():
        parts += [f"## `{module.path}`", *_prose(module)]
        for member in members:
            parts += [f"### `{member.name}`", *_signature(member), *_prose(member)]
            inherited = []
            for method in methods_of(member):
                owner = method.canonical_path.rpartition(".")[0]
                if owner != member.canonical_path and owner in public:
                    name = f"{owner.rpartition('.')[2]}.{method.name}"
                    inherited.append(f"[`{name}`](#{name.replace('.', '').lower()})")
                else:
                    parts += [f"#### `{member.name}.{method.name}`", *_signature(method), *_prose(method)]
            if inherited:
                parts.append(f"**Inherited:** {', '.join(inherited)}")
    return "\n\n".join(parts) + "\n"


def parameters_of(member: Any) -> list[Any]:
    """Return what a caller passes to a function or a class."""
    return [parameter for parameter in member.parameters if parameter.name not in ("self", "cls")]


def methods_of(member: Any) -> list[Any]:
    """Return a class's public methods and properties that have a docstring, its bases' among them."""
    members = member.all_members.values() if member.is_class else []
    return [each for each in members if each.docstring and not _is_internal(each)]


def _is_internal(method: Any) -> bool:
    owner = method.canonical_path.split(".")[-2]
    return method.name.startswith("_") or method.name in INTERNAL_MEMBERS.get(owner, "").split()


def _modules(module: Any) -> Iterator[griffe.Module]:
    yield module
    for _, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module:
            yield from _modules(member)


def _signature(member: Any) -> list[str]:
    if member.is_attribute:
        return []
    arguments = []
    starred = False
    for parameter in parameters_of(member):
        if parameter.kind == griffe.ParameterKind.keyword_only and not starred:
            arguments.append("*")
        starred |= parameter.kind in (griffe.ParameterKind.keyword_only, *STARS)
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and parameter.kind not in STARS else ""
        arguments.append(f"{STARS.get(parameter.kind, '')}{parameter.name}{annotation}{default}")
    result = f" -> {member.returns}" if member.is_function and member.returns else ""
    call = f"{member.name}({', '.join(arguments)}){result}"
    if len(call) > LINE_LENGTH:
        call = "\n".join([f"{member.name}(", *(f"    {argument}," for argument in arguments), f"){result}"])
    return [f"```py\n{call}\n```"]  # not "python", which tests/test_docs.py would run


def _prose(member: Any) -> Iterator[str]:
    for section in member.docstring.parsed if member.docstring else []:
        yield re.sub(r"(?<!`)``(?!`)", "`", _section(section))


def _section(section: Any) -> str:
    kind = section.kind.value
    if kind == "text":
        return section.value
    if kind == "admonition":
        return f"**{section.title}:**\n\n{section.value.description}"
    if kind == "examples":
        return "\n\n".join(
            text if part.value == "text" else f"```pycon\n{text}\n```" for part, text in section.value
        )
    if kind in LIST_TITLES:
        items = [
            f"- `{getattr(item, 'name', item.annotation)}`: {' '.join(item.description.split())}"
            for item in section.value
        ]
        return "\n".join([f"**{LIST_TITLES[kind]}:**", "", *items])
    return f"**{kind.capitalize()}:** {' '.join(item.description for item in section.value)}"


if __name__ == "__main__":
    PAGE.write_text(render(public_names()), encoding="utf-8")
