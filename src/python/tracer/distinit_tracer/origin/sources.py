"""Reads the user's source, to find where a value that entered PyTorch came from.

It follows names back from one line, nearest first, until it meets a call that is known not to
repeat. It is a guess, and only explains a difference that the trace has shown at that line.
"""

import ast
import contextlib
import enum
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

Site = tuple[str, int]
# A key of the table of causes, such as "clock", and the line that shows it.
Finding = tuple[str, Site]
# A variable: the function that it is local to, if any, and its name.
_Key = tuple[ast.AST | None, str]
_Function = ast.FunctionDef | ast.AsyncFunctionDef

_MOST_FILES = 2000
# The search stops here. Following a name to one of its values adds 1 to the distance.
_LONGEST_DISTANCE = 12
# A loop or a test that a statement stands in is weaker evidence than its operands.
_DISTANCE_TO_A_CONDITION = 3
_SEEDERS = {"manual_seed", "seed", "manual_seed_all", "set_seed", "seed_everything"}
_KINDS = {
    "entropy": {"urandom", "uuid1", "uuid4", "SystemRandom", "getpid", "randbits", "randbelow"},
    "clock": {
        "time",
        "time_ns",
        "perf_counter",
        "perf_counter_ns",
        "monotonic",
        "monotonic_ns",
        "process_time",
        "now",
        "utcnow",
        "today",
    },
    "folder_order": {"listdir", "scandir", "glob", "iglob", "rglob", "iterdir", "walk"},
    "hash_order": {"set", "frozenset", "hash", "id"},
    "race": {"as_completed", "imap_unordered"},
}
# Calls whose result does not depend on the order of their input.
_ORDER_FREE = {"sorted", "len", "min", "max", "sort", "unique"}
_READERS = {"open", "load", "loadtxt", "read_text", "read_bytes", "read_csv"}
_GLOBAL_SEEDERS = (
    "torch.manual_seed",
    "torch.seed",
    "torch.random.",
    "torch.cuda.",
    "transformers.",
    "lightning.",
    "pytorch_lightning.",
    "accelerate.",
)
_THREADS = {"Thread", "submit", "map", "apply_async"}


class _Reach(enum.Flag):
    """What about an expression can reach the result: the order of its items, or their values."""

    ORDER = enum.auto()
    VALUE = enum.auto()
    # Whether to follow a parameter to all callers. Not if the search came in through one call.
    CALLERS = enum.auto()


class Program:
    """An index of the user's source files, which tells where each variable gets its values.

    `source_of` searches that index backwards from one line. `unseeded` names the global generators
    whose states differ between the runs. `unseeded_sites` are the lines that were seen to make a
    generator without a seed.
    """

    def __init__(self, files: Iterable[str], unseeded: set[str], unseeded_sites: set[Site]) -> None:
        self._unseeded_sites = unseeded_sites
        self._unseeded = unseeded
        self._files: dict[ast.AST, str] = {}
        self._imports: dict[str, str] = {}
        # The expressions that a name gets its value from: by assignment, as a function's result, or
        # as a parameter.
        self._assignments: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._results: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._arguments: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        for file in sorted(files)[:_MOST_FILES]:
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                self._files[ast.parse(Path(file).read_bytes())] = str(Path(file).absolute())
        nodes = [node for tree in self._files for node in ast.walk(tree)]
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._locals = {
            (self._function_of(node), node.id if isinstance(node, ast.Name) else node.arg)
            for node in nodes
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        } - {
            (self._function_of(node), name)
            for node in nodes
            if isinstance(node, (ast.Global, ast.Nonlocal))
            for name in node.names
        }
        for node in nodes:
            self._learn(node)
        for node in nodes:
            if isinstance(node, _Function):
                self._learn_function(node)

    def source_of(self, site: Site | None) -> Finding | None:
        node = self._statement_at(site)
        if node is None:
            return None
        starts = _results_of(node) if isinstance(node, _Function) else [node]
        return self._search(starts)

    def source_of_seeds(self, site: Site | None) -> Finding | None:
        """The operator at `site` drew from a PyTorch generator. Finds why its state differs."""
        statement = self._statement_at(site)
        words = [
            node for node in ast.walk(statement or ast.Pass()) if isinstance(node, ast.keyword)
        ]
        if generators := [word.value for word in words if word.arg == "generator"]:
            return self._search(generators)
        calls = [call for name in sorted(_SEEDERS) for call in self._calls[name]]
        return self._search(
            call for call in calls if self._dotted(call.func).startswith(_GLOBAL_SEEDERS)
        )

    def is_function(self, site: Site | None) -> bool:
        return isinstance(self._statement_at(site), _Function)

    def _search(self, starts: Iterable[ast.AST]) -> Finding | None:
        """Returns the nearest call that does not repeat, among all that `starts` depend on."""
        waiting: list[tuple[int, int, ast.AST, _Reach]] = []
        seen: set[tuple[ast.AST, _Reach]] = set()

        def visit(distance: int, node: ast.AST, reach: _Reach) -> None:
            if distance <= _LONGEST_DISTANCE and (node, reach) not in seen:
                seen.add((node, reach))
                heapq.heappush(waiting, (distance, len(seen), node, reach))

        def follow(distance: int, assignment: ast.AST, reach: _Reach) -> None:
            for index, part in enumerate(self._with_conditions(assignment)):
                visit(distance + (_DISTANCE_TO_A_CONDITION if index else 0), part, reach)

        for start in starts:
            follow(0, start, _Reach.ORDER | _Reach.VALUE | _Reach.CALLERS)
        while waiting:
            distance, _, expression, reach = heapq.heappop(waiting)
            for node, reaches in _walk(expression, reach):
                kind = self._kind_of(node)
                if kind and (_Reach.ORDER if kind.endswith("_order") else _Reach.VALUE) in reaches:
                    return self._finding(kind, node)
                key = self._key_of(node)
                for result in self._results.get(key, ()):
                    follow(distance + 1, result, reaches & ~_Reach.CALLERS)
                for argument in self._arguments.get(key, ()) if _Reach.CALLERS in reaches else ():
                    follow(distance + 1, argument, reaches)
                for assignment in self._assignments.get(key, ()):
                    follow(
                        distance + 1, assignment, reaches if key[0] else reaches | _Reach.CALLERS
                    )
                    if self._runs_in_thread(assignment):
                        visit(distance + 2, _Race(assignment), reaches)
        return None

    def _finding(self, kind: str, node: ast.AST) -> Finding:
        node = node.assignment if isinstance(node, _Race) else node
        *_, tree = self._ancestors(node)
        return kind, (self._files[tree], getattr(node, "lineno", 1))

    def _kind_of(self, node: ast.AST) -> str | None:
        if isinstance(node, _Race):
            return "race"
        if isinstance(node, (ast.Set, ast.SetComp)):
            return "hash_order"
        if not isinstance(node, ast.Call):
            return None
        path = self._dotted(node.func).split(".")
        is_bare = path[-1] == "seed" and not (node.args or node.keywords)
        if is_bare or self._finding("", node)[1] in self._unseeded_sites:
            return "unseeded_generator"
        if path[-1] == "seed":
            return None
        if path[0] == "numpy" and path[-1].startswith("empty"):
            return "uninitialized"
        library = {("random",): "random", ("numpy", "random"): "numpy"}.get(tuple(path[:-1]))
        if path[0] == "torch" and path[-1].startswith(("rand", "multinomial", "bernoulli")):
            library = None if any(word.arg == "generator" for word in node.keywords) else "torch"
        if library in self._unseeded and path[-1][0].islower():
            return f"unseeded_{library}"
        if path[0] == "secrets":
            return "entropy"
        return next((kind for kind, names in _KINDS.items() if path[-1] in names), None)

    def _learn(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            self._imports |= {
                alias.asname or alias.name: prefix + alias.name for alias in node.names
            }
        elif isinstance(node, ast.Call):
            self._calls[_last_name(node.func)].append(node)
            if isinstance(self._parents[node], ast.Expr) and _last_name(node.func) != "print":
                # As in samples.append(x) and shuffle(samples).
                is_shuffle = "shuffle" in _last_name(node.func) and node.args
                self._assign(
                    [node.args[0] if is_shuffle else getattr(node.func, "value", None)], node
                )
        elif isinstance(node, ast.Assign):
            self._assign(node.targets, node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            self._assign([node.target], node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._assign([node.target], node.iter)
        elif isinstance(node, ast.withitem):
            self._assign([node.optional_vars], node.context_expr)

    def _learn_function(self, function: _Function) -> None:
        owner = self._parents[function]
        self._results[None, function.name] += _results_of(function)
        name, is_method = function.name, isinstance(owner, ast.ClassDef)
        if isinstance(owner, ast.ClassDef):
            if name == "__init__":
                name = owner.name
            elif name in ("__call__", "__iter__", "__getitem__"):
                self._results[None, owner.name] += _results_of(function)
        names = [argument.arg for argument in function.args.args[is_method:]]
        for call in self._calls[name]:
            given = [
                *zip(names, call.args, strict=False),
                *((word.arg, word.value) for word in call.keywords),
            ]
            for parameter, value in given:
                self._arguments[function, parameter or ""].append(value)

    def _assign(self, targets: Iterable[ast.AST | None], value: ast.AST) -> None:
        for target in targets:
            while isinstance(target, (ast.Subscript, ast.Starred)):
                target = target.value
            if isinstance(target, (ast.Tuple, ast.List)):
                self._assign(target.elts, value)
            elif target is not None and self._is_variable(target):
                self._assignments[self._key_of(target)].append(value)

    def _is_variable(self, node: ast.AST) -> bool:
        start = node
        while isinstance(start, ast.Attribute):
            start = start.value
        return _last_name(node) not in ("", "self") and _last_name(start) not in self._imports

    def _key_of(self, node: ast.AST) -> _Key:
        """Attributes and globals are known by their name alone."""
        if isinstance(node, ast.Name):
            for scope in self._ancestors(node):
                if isinstance(scope, _Function) and (scope, node.id) in self._locals:
                    return scope, node.id
        return None, _last_name(node)

    def _with_conditions(self, node: ast.AST) -> Iterator[ast.AST]:
        """The statement or its head, and the loops and tests that it stands in."""
        for part in (node, *self._ancestors(node)):
            if isinstance(part, _Function):
                return
            if isinstance(part, (ast.For, ast.If, ast.While)):
                yield part.iter if isinstance(part, ast.For) else part.test
            elif part is node:
                yield from getattr(part, "items", [part])

    def _runs_in_thread(self, node: ast.AST) -> bool:
        function = self._function_of(node)
        is_delivery = isinstance(self._parents[node], (ast.Expr, ast.AugAssign))
        return (
            is_delivery
            and isinstance(function, _Function)
            and any(
                _last_name(value) == function.name
                for name in _THREADS
                for call in self._calls[name]
                for value in (*call.args, *(word.value for word in call.keywords))
            )
        )

    def _statement_at(self, site: Site | None) -> ast.AST | None:
        if site is None:
            return None
        trees = [tree for tree, file in self._files.items() if file == site[0]]
        found = [
            node
            for tree in trees
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt) and node.lineno <= site[1] <= (node.end_lineno or 0)
        ]
        return max(found, key=lambda node: (node.lineno, node.col_offset), default=None)

    def _dotted(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted(node.value)}.{node.attr}"
        return self._imports.get(_last_name(node), _last_name(node)) or "?"

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _function_of(self, node: ast.AST) -> ast.AST | None:
        return next(
            (scope for scope in self._ancestors(node) if isinstance(scope, _Function)), None
        )


class _Race(ast.AST):
    """Marks an assignment in a thread. The search reports it only if nothing nearer is at fault."""

    def __init__(self, assignment: ast.AST) -> None:
        self.assignment = assignment


def _walk(node: ast.AST, reach: _Reach) -> Iterator[tuple[ast.AST, _Reach]]:
    yield node, reach
    name = _last_name(node.func) if isinstance(node, ast.Call) else ""
    if isinstance(node, ast.Compare) or name in _ORDER_FREE:
        reach &= ~_Reach.ORDER
    # A time in a folder's name changes nothing that is read from there.
    if name in _READERS or name in _KINDS["folder_order"]:
        reach &= ~_Reach.VALUE
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, reach)


def _results_of(function: _Function) -> list[ast.AST]:
    kinds = (ast.Return, ast.Yield, ast.YieldFrom)
    return [node.value for node in ast.walk(function) if isinstance(node, kinds) and node.value]


def _last_name(node: ast.AST | None) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))
