"""Write the site's pages api-cpp.md and api-python.md from the doc comments and docstrings.

    build/tools/bin/python scripts/api-reference.py FOLDER

Doxygen reads the headers and Griffe the package, so nothing needs to be built.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from xml.etree.ElementTree import Element, parse

import griffe

ROOT = Path(__file__).resolve().parent.parent

CPP_INTRODUCTION = """\
# C++ API reference

Names are in the namespace `distinit`, unless a heading says otherwise. `<distinit/distinit.hpp>`
includes every header but those for CUDA and LibTorch. A *leaf* is a
[micro-batch](same-bits.md#how-it-works). Names in `detail` are not part of the API."""

PYTHON_INTRODUCTION = """\
# Python API reference

A *leaf* is a [micro-batch](same-bits.md#how-it-works). An `Array` is any object with DLPack or the
buffer protocol. Methods are shown without `self`. `distinit.horovod` has
[Horovod's own API](ddp.md#horovod)."""

ADAPTERS = ("distinit.transformers", "distinit.trl", "distinit.accelerate", "distinit.lightning")
MODULES = ("distinit", "distinit.torch", *ADAPTERS)

DOXYFILE = """\
INPUT = include/distinit
RECURSIVE = YES
EXCLUDE = include/distinit/detail
EXCLUDE_SYMBOLS = detail
FILE_PATTERNS = *.hpp *.cuh
EXTENSION_MAPPING = cuh=C++
EXTRACT_ALL = YES
MACRO_EXPANSION = YES
EXPAND_ONLY_PREDEF = YES
PREDEFINED = DISTINIT_HOST_DEVICE= DISTINIT_NO_DANGLING= DISTINIT_STRING_ABI= DISTINIT_VECTOR_ABI=
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
QUIET = YES
"""
# Doxygen skips plain comments. One with a blank line after it is about the declarations below.
REMARK = re.compile(r"^(?: *// .*\n| *//\n)+(?=\n)", re.MULTILINE)
INTERNAL = re.compile(r"Not part of the public API|NOLINT|detail::(Job|Channel|Operation|device::)")


def output_of(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    done.check_returncode()
    return done.stdout


def page(parts: list[str], language: str, comment: str, formatter: list[str]) -> str:
    """Joins the parts, and formats all their code in one call."""
    block = re.compile(rf"(?<=```{language}\n).*?(?=\n```)", re.DOTALL)
    text = "\n\n".join(filter(None, parts)) + "\n"
    separator = f"\n\n{comment} NEXT BLOCK\n\n"
    formatted = iter(output_of(formatter, separator.join(block.findall(text))).split(separator))
    return block.sub(lambda _: next(formatted).strip(), text)


def text_of(node: Element, path: str = ".") -> str:
    child = node.find(path)
    return "" if child is None else " ".join("".join(child.itertext()).split())


def markdown_of(node: Element) -> str:
    inner = (node.text or "") + "".join(markdown_of(each) + (each.tail or "") for each in node)
    forms = {"computeroutput": "`{}`", "verbatim": "\n\n```cpp\n{}\n```\n\n", "para": "{}\n\n"}
    return forms.get(node.tag, "{}").format(inner)


def with_quoted_headers(text: str) -> str:
    """Markdown would take a bare <header> for HTML."""
    return re.sub(r"(?<!\S)<[\w/.]+>", r"`\g<0>`", text)


def comment_of(node: Element) -> str:
    text = "".join(markdown_of(each) for each in node if each.tag.endswith("description"))
    return with_quoted_headers(re.sub(r"\s*\n\n\s*", "\n\n", text).strip())


def place_of(node: Element) -> tuple[str, int]:
    [location] = node.findall("location")
    return location.attrib["file"].removeprefix("include/"), int(location.attrib["line"])


def remarks_in(header: str) -> Iterator[tuple[int, str]]:
    text = (ROOT / "include" / header).read_text()
    for remark in REMARK.finditer(text):
        yield text.count("\n", 0, remark.start()) + 1, remark.group()


def name_of(node: Element) -> str:
    return (text_of(node, "compoundname") or text_of(node, "qualifiedname")).split("::", 1)[-1]


def template_of(node: Element) -> str:
    parameters = [
        f"{text_of(each, 'type')} {text_of(each, 'declname')}"
        + (f" = {default}" if (default := text_of(each, "defval")) else "")
        for each in node.findall("templateparamlist/param")
    ]
    requires = f"requires {clause}\n" if (clause := text_of(node, "requiresclause")) else ""
    return f"template <{', '.join(parameters)}>\n{requires}" if parameters else ""


def commented(node: Element, declaration: str) -> str:
    lines = comment_of(node).splitlines()
    return "".join(f"/// {line}\n" for line in lines) + declaration


def class_of(node: Element, compounds: dict[str, Element]) -> str:
    members = [
        *node.findall("sectiondef/memberdef[@prot='public']"),
        *(compounds[each.attrib["refid"]] for each in node.findall("innerclass[@prot='public']")),
    ]
    lines = [(place_of(each)[1], commented(each, cpp_of(each, compounds))) for each in members]
    header, first = place_of(node)
    last = max((line for line, _ in lines), default=first)
    lines += [(line, f"\n{text}") for line, text in remarks_in(header) if first < line < last]
    body = "\n".join(text for _, text in sorted(lines) if not INTERNAL.search(text))

    kind, name = node.attrib["kind"], name_of(node).split("::")[-1]
    bases = [text_of(each) for each in node.findall("basecompoundref")]
    public = ", ".join(f"public {base}" for base in bases if "detail::" not in base)
    head = f"{template_of(node)}{kind} {name}{' : ' if public else ''}{public}"
    return f"{head} {{\n{'public:' if kind == 'class' else ''}\n{body}\n}};"


def cpp_of(node: Element, compounds: dict[str, Element]) -> str:
    """The declaration, without bodies and private members."""
    name, type_name = text_of(node, "name"), text_of(node, "type")
    match node.attrib["kind"]:
        case "class" | "struct":
            return class_of(node, compounds)
        case "concept":
            return re.sub(r"concept [\w:]*::", "concept ", text_of(node, "initializer")) + ";"
        case "enum":
            values = [commented(each, text_of(each, "name")) for each in node.findall("enumvalue")]
            return f"enum class {name} {{\n" + ",\n".join(values) + "};"
        case "typedef":
            return f"{template_of(node)}using {name} = {type_name};"
    specifiers = " ".join(word for word in ("static", "explicit") if node.get(word) == "yes")
    rest = text_of(node, "argsstring") + text_of(node, "initializer")
    return f"{template_of(node)}{specifiers} {type_name} {name}{rest};"


def cpp_page() -> str:
    with tempfile.TemporaryDirectory() as folder:
        output_of(["doxygen", "-"], f'{DOXYFILE}OUTPUT_DIRECTORY = "{folder}"\n')
        found = [node for file in Path(folder).glob("xml/*.xml") for node in parse(file).getroot()]
    compounds = {node.attrib["id"]: node for node in found if node.tag == "compounddef"}

    nodes = []
    for compound in compounds.values():
        if compound.get("kind") == "namespace":
            nodes += compound.findall("sectiondef/memberdef")
            nodes += [compounds[each.attrib["refid"]] for each in compound.findall("innerclass")]
        elif compound.get("kind") == "concept":
            nodes.append(compound)
    headers = defaultdict(list)
    for node in sorted(nodes, key=place_of):
        if "detail::" not in name_of(node) and not INTERNAL.search(comment_of(node)):
            headers[place_of(node)[0]].append(node)

    parts = [CPP_INTRODUCTION, "| Header | Names |\n|---|---|"]
    for header, declared in headers.items():
        names = ", ".join(f"`{name}`" for name in dict.fromkeys(map(name_of, declared)))
        link = f"[{header.removeprefix('distinit/')}](#{re.sub('[/.]', '', header)})"
        parts[1] += f"\n| {link} | {names} |"
        parts.append(f"## `<{header}>`")
        before_code = (ROOT / "include" / header).read_text().split("namespace distinit")[0]
        for remark in REMARK.findall(before_code):
            parts.append(with_quoted_headers(re.sub(r"(?m)^// ?", "", remark).strip()))
        # A call's overloads and its asynchronous form share a heading.
        for name, family in groupby(declared, lambda node: name_of(node).removesuffix("_async")):
            first, *others = family
            code = [cpp_of(first, compounds), *(commented(n, cpp_of(n, compounds)) for n in others)]
            parts += [f"### `{name}`", comment_of(first), "```cpp\n" + "\n\n".join(code) + "\n```"]
    return page(parts, "cpp", "//", ["clang-format-22", "--assume-filename=api.hpp"])


def docstring_of(node: griffe.Object | griffe.Alias) -> str:
    return node.docstring.value if node.docstring else ""


def indented(text: str) -> str:
    return re.sub(r"(?m)^(?=.)", "    ", text)


def python_of(node: griffe.Object | griffe.Alias, docstring: str = "") -> str:
    """The declaration, as in a stub file."""
    node = node.final_target if isinstance(node, griffe.Alias) else node
    end = "\n" if "\n" in docstring else ""
    body = [f'"""{docstring}{end}"""'] if docstring else []
    if isinstance(node, griffe.Attribute):
        annotation = f": {node.annotation}" if node.annotation else ""
        value = f" = {node.value}" if node.value and "class-attribute" in node.labels else ""
        return "\n".join([node.name + annotation + value, *body])
    if isinstance(node, griffe.Function):
        kinds = "".join(f"@{kind}\n" for kind in node.labels & {"classmethod", "staticmethod"})
        head = f"{kinds}def {node.signature()}:"
    else:
        assert isinstance(node, griffe.Class)
        bases = [str(base) for base in node.bases if not str(base).startswith("_")]
        head = f"class {node.name}({', '.join(bases)}):"
        members = filter(is_for_users, node.members.values())
        body += [python_of(member, docstring_of(member)) for member in members]
    return head + "\n" + indented("\n".join(body) or "...")


def is_for_users(member: griffe.Object | griffe.Alias) -> bool:
    assert member.parent is not None
    if INTERNAL.search(docstring_of(member)):
        return False
    # The adapters' other methods are hooks, which only their frameworks call.
    if member.parent.path.startswith(ADAPTERS):
        return member.name in ("__init__", "merged_attributes", "step_loss")
    if member.name.startswith("__"):
        return member.name in ("__init__", "__iter__", "__len__", "__getitem__")
    return not member.name.startswith("_")


def python_page() -> str:
    package = griffe.load("distinit", search_paths=[ROOT / "src/python"], allow_inspection=False)
    parts = [PYTHON_INTRODUCTION, "| Module | Names |\n|---|---|"]
    for path in MODULES:
        module = package.modules_collection[path]
        # A module may pass on a framework's own class, which that framework documents.
        names = [
            name
            for name in map(str, module.exports)
            if getattr(module[name], "target_path", path).startswith("distinit")
        ]
        links = [f"[`{name}`](#{(path + name).replace('.', '').lower()})" for name in names]
        parts[1] += f"\n| `{path}` | {', '.join(links)} |"
        # Only the prose: a module's sample of code may have lost its indentation.
        prose = [text for text in docstring_of(module).split("\n\n") if text.endswith(".")]
        parts += [f"## `{path}`", *prose]
        for name in names:
            code = f"```python\n{python_of(module[name])}\n```"
            parts += [f"### `{path}.{name}`", docstring_of(module[name]), code]
    ruff = [sys.executable, "-m", "ruff", "format", "--no-cache", "--stdin-filename=api.pyi"]
    return page(parts, "python", "#", ruff)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the API reference from the source.")
    parser.add_argument("folder", type=Path, help="where the two pages go")
    folder = parser.parse_args().folder
    (folder / "api-cpp.md").write_text(cpp_page())
    (folder / "api-python.md").write_text(python_page())


if __name__ == "__main__":
    main()
