"""The API reference is current, and its docstrings describe every argument and result."""

import re

import pytest

pytest.importorskip("griffe")

from tools.api_reference import PAGE, methods_of, parameters_of, public_names, render


@pytest.fixture(scope="module")
def names():
    return public_names()


def faults_of(member):
    if member.is_attribute:
        return []
    if not member.docstring:
        return ["has no docstring"]
    sections = {section.kind.value: section.value for section in member.docstring.parsed}
    arguments = {item.name.lstrip("*") for item in sections.get("parameters", [])}
    attributes = {item.name for item in sections.get("attributes", [])}  # a record may list its fields so
    descriptions = " ".join(item.description for item in sections.get("parameters", []))
    mentioned = set(re.findall(r"``(\w+)``", descriptions))  # one entry may speak for several
    taken = {parameter.name for parameter in parameters_of(member)}
    faults = [f"lacks {name} in Args" for name in sorted(taken - arguments - attributes - mentioned)]
    if member.is_function or taken:  # griffe does not see the fields of a NamedTuple
        faults += [f"has {name} in Args, but does not take it" for name in sorted(arguments - taken)]
    if member.is_function and str(member.returns) != "None" and not {"returns", "yields"} & set(sections):
        faults.append("lacks Returns")
    return faults


def faults_in(names):
    return [
        f"{module.path}.{name} {fault}"
        for module, members in names.items()
        for member in members
        for name, each in [
            (member.name, member),
            *((f"{member.name}.{m.name}", m) for m in methods_of(member)),
        ]
        for fault in faults_of(each)
    ]


def test_the_page_is_current(names):
    current = PAGE.read_text(encoding="utf-8") == render(names)
    assert current, "docs/api.md is stale: run `make docs`"


def test_public_names_describe_their_arguments_and_results(names):
    faults = faults_in(names)
    assert not faults, "\n".join(faults)


def test_a_new_package_is_public_and_its_gaps_are_found(tmp_path):
    package = tmp_path / "sparse_attn" / "later"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("from .run import Plan, run\n__all__ = ['Plan', 'run']")
    (package / "run.py").write_text(
        'def run(x, *, y) -> int:\n    """Run.\n\n    Args:\n        x: Known.\n        z: Gone.\n    """\n'
        'class Plan:\n    """A plan."""\n    def __init__(self, size): ...\n'
        '    def grow(self, by) -> None:\n        """Grow."""\n'
    )
    assert faults_in(public_names(tmp_path)) == [
        "sparse_attn.later.Plan lacks size in Args",
        "sparse_attn.later.Plan.grow lacks by in Args",
        "sparse_attn.later.run lacks y in Args",
        "sparse_attn.later.run has z in Args, but does not take it",
        "sparse_attn.later.run lacks Returns",
    ]
