"""Tells from its code, without running it, whether a scorer in a file has changed. Comments and layout do not count."""

import ast
import copy
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from tracegrade.registry.user_code import folders_of, is_installed, stamp

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def version_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def version_of_neighbours(path: str) -> str:
    """Of the user's modules that the file imports, directly or not."""
    folders = folders_of(path)
    return _version_of_modules(_module(path, folders, stamp(path))[1], path)


def version_of_scorer(tree: ast.Module, path: str, own: Collection[str], scorers: Collection[str]) -> str:
    """Of the statements that a scorer may depend on, and the modules that those import.

    `own` are the variables that hold it, and `scorers` those that hold any scorer.
    """
    statements = [each for statement in tree.body for each in _split(statement)]
    code = {each: _sets(each) for each in statements if not _is_no_part_of(each, scorers)}
    kept: set[ast.stmt] = set()
    needed = set(own)
    while more := [each for each in code.keys() - kept if code[each] & needed or _may_affect_all(each, scorers)]:
        kept.update(more)
        needed.update(node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name))
    if needed & {"globals", "eval", "exec"} or not any(names.intersection(own) for names in code.values()):
        kept = set(statements)
    part = ast.Module([each for each in statements if each in kept], [])
    return version_of(ast.unparse(part) + _version_of_modules(_imported(part, path, folders_of(path)), path))


def _split(statement: ast.stmt) -> Iterator[ast.stmt]:
    """An import of several names, as one for each."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        yield statement
        return
    for alias in statement.names:
        (single := copy.copy(statement)).names = [alias]
        yield single


def _sets(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias():
            return {node.asname or node.name.partition(".")[0]}
        case ast.Name(ctx=ast.Store()):
            return {node.id}
    return set().union(*map(_sets, ast.iter_child_nodes(node)))


def _is_no_part_of(node: ast.AST, scorers: Collection[str]) -> bool:
    """Whether it is a docstring, a script's own block, or only says which of the scorers run and at what rates."""
    match node:
        case ast.Expr(ast.Constant()) | ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), _, []):
            return True
        case ast.Expr(ast.Call() as inner) | ast.Call(ast.Attribute(inner, "register" | "start")):
            return inner.id in scorers if isinstance(inner, ast.Name) else _is_no_part_of(inner, scorers)
        case ast.For(ast.Name(variable), ast.Name() | ast.Tuple() | ast.List()) if variable in scorers:
            return all(_is_no_part_of(each, scorers) for each in node.body)
    return False


def _may_affect_all(statement: ast.stmt, scorers: Collection[str]) -> bool:
    """Whether it may do more than give a value to a name."""
    if isinstance(statement, _DEFINITIONS):
        return bool(statement.decorator_list) and statement.name not in scorers  # which may put it in a table
    match statement:
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()) | ast.Import() | ast.ImportFrom():
            return "*" in _sets(statement)
    return True


def _version_of_modules(files: Iterable[str], path: str) -> str:
    folders, waiting, versions = folders_of(path), set(files), {path: ""}
    while waiting := waiting - versions.keys():
        file = waiting.pop()
        versions[file], imported = _module(file, folders, stamp(file))
        waiting |= imported
    return version_of(" ".join(sorted(set(versions.values()) - {""})))


@cache
def _module(file: str, folders: tuple[str, ...], its_stamp: object) -> tuple[str, frozenset[str]]:
    """Its version, and the files that it may import. The collector asks for these several times a second."""
    try:
        tree = ast.parse(Path(file).read_bytes())
        return version_of(ast.unparse(tree)), frozenset(_imported(tree, file, folders))
    except OSError:
        return "", frozenset()
    except (SyntaxError, ValueError, RecursionError):  # loading it says what is wrong
        return str(its_stamp), frozenset()


def _imported(tree: ast.Module, file: str, folders: tuple[str, ...]) -> Iterator[str]:
    """Where the modules that it imports would be, if they are the user's. Imports inside functions count."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for folder in Path(file).parents[level - 1 : level] if level else map(Path, folders):
                for alias in node.names:
                    place = folder
                    for part in f"{package}.{alias.name}".lstrip(".").split("."):
                        if os.path.isdir(place) and not is_installed(str(place := place / part)):
                            yield from (f"{place}.py", str(place / "__init__.py"))
