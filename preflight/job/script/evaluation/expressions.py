"""The values of expressions, and the names and modules that they refer to."""

import ast
import operator
from abc import abstractmethod
from collections.abc import Sequence

from preflight.job.script.evaluation import operators
from preflight.job.script.evaluation.names import (
    Frame,
    Imported,
    LocalClass,
    LocalFiles,
    LocalFunction,
    Parent,
    is_worth_parsing,
)
from preflight.job.script.evaluation.parsers import DeclaredParser
from preflight.job.script.evaluation.state import CallArguments, ScriptState
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    MAX_TEXT,
    NONE,
    UNKNOWN,
    UNLIKELY,
    External,
    Instance,
    Items,
    Mutable,
    Table,
    Value,
    blur,
    chance,
    computed,
    either,
    opposite,
    update,
    wrapped,
)
from preflight.job.script.start import ScriptStart

MAX_NAME_LENGTH = 300


class Expressions(ScriptState, ast.NodeVisitor):
    """`visit` returns an expression's value."""

    def __init__(self, file: str, start: ScriptStart) -> None:
        super().__init__(file, start)
        self._files = LocalFiles(file, start.scope)
        self.imports: set[Imported] = set()
        self._modules: dict[str, Frame | Value] = {}  # a value stands for every name of one that was not followed

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None:
        """Follow `target = value`."""

    def value_of(self, node: ast.expr | None) -> Value:
        """Return an expression's value. One that is left out is None."""
        if node is None:
            return NONE
        self.spend()
        value: Value = self.visit(node)
        return value

    def generic_visit(self, node: ast.AST) -> Value:
        blur(*(self.value_of(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)))
        return UNKNOWN

    # Names

    def visit_Name(self, node: ast.Name) -> Value:
        return self._lookup(self.frame, node.id) or Value(External(node.id))

    def _lookup(self, frame: Frame, name: str) -> Value | None:
        holder = frame.holder_of(name)
        if holder and (value := holder.names.get(name)):
            return self._resolved(value.held).at_most(value.certainty) if isinstance(value.held, Imported) else value
        for module in frame.module.star_imports:
            self.spend()
            found = None if module.is_library else self._module(module)
            if isinstance(found, Frame) and (value := self._lookup(found, name)):
                return value
        return None

    def _resolved(self, imported: Imported) -> Value:
        """Return what an import gives: a library's name, a local module, or a name in one."""
        self.spend()
        if imported.is_library:
            return self._external(imported.name)
        if self._files.find(imported):
            return Value(Instance(Table(), of_class=imported))
        parent, _, name = imported.name.rpartition(".")
        if (parent or imported.folder is not None) and self._files.find(package := imported._replace(name=parent)):
            return self._member(package, name)
        return self._external(imported.name) if imported.folder is None else UNKNOWN

    def _member(self, module: Imported, name: str) -> Value:
        if self._files.find(module.child(name)):
            return self._resolved(module.child(name))
        found = self._module(module)
        if isinstance(found, Frame):
            return Value(found.names) if name == "__dict__" else self._lookup(found, name) or UNKNOWN
        return self.attribute(found, name)

    def _module(self, module: Imported) -> Frame | Value:
        """Follow a local module's own statements, the first time that one of its names is used."""
        file = self._files.find(module)
        if not file or not file.endswith(".py") or (file not in self._modules and self.reach == UNLIKELY):
            return UNKNOWN
        if file not in self._modules:
            self._modules[file] = UNKNOWN
            text = self._files.text_of(file)
            if text is not None and not is_worth_parsing(file, text):
                self._modules[file] = Value(External(f"<{module.name}>"))
            elif text is not None and (tree := self._files.tree_of(text)):
                frame = self._modules[file] = Frame(file, Table({"__name__": Value(module.name)}))
                with self.changed(frame=frame, line=1, reach=self.reach, writes_are_unsure=False):
                    self.run(tree.body)
                self._share(frame)
        return self._modules[file]

    def _share(self, frame: Frame) -> None:
        """Modules that we never follow may import this one too, and add to a parser or a dict of its own."""
        for value in frame.names.known().values():
            if isinstance(value.held, DeclaredParser):
                value.held.is_shared = True
            elif isinstance(value.held, Mutable):
                value.held.blur()

    def imported_files(self) -> set[str]:
        """Return the local modules that were imported so far."""
        files = (self._files.find(module) for module in self.imports if not module.is_library)
        return {file for file in files if file and file.endswith(".py")}

    def has_unread_modules(self) -> bool:
        return any(not isinstance(self._modules.get(file), Frame) for file in self.imported_files())

    def _external(self, name: str) -> Value:
        if name in ("os.environ", "sys.argv"):
            return Value(self.environ if name == "os.environ" else self.argv)
        return Value(External(name))

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        holder = self.value_of(node.value)
        if isinstance(holder.held, Mutable):  # `add = parser.add_argument`: it may be changed by that name
            holder.held.blur()
        return self.attribute(holder, node.attr)

    def attribute(self, holder: Value, name: str) -> Value:
        held, found = holder.held, None
        if isinstance(held, External) and len(held.name) < MAX_NAME_LENGTH:
            full = f"{held.name}.{name}"
            found = Value(External(full, held.call)) if held.call else self._external(full)
        elif isinstance(held, Instance):
            found = self._attribute_of_instance(holder, held, name)
        elif isinstance(held, LocalClass):
            found = held.lookup(name)
        elif isinstance(held, Parent):
            found = self._inherited(held, name)
        elif isinstance(held, str) and name == "type":  # of a torch.device, which we hold as its name
            found = Value(held.partition(":")[0])
        return found.at_most(holder.certainty) if found else UNKNOWN

    def _attribute_of_instance(self, holder: Value, held: Instance, name: str) -> Value | None:
        if isinstance(held.of_class, Imported):
            return self._member(held.of_class, name)
        if name == "__dict__":
            return Value(held.attributes)
        if (own := held.attributes.get(name)) or held.of_class is None:
            return own
        found: Value | None = held.of_class.lookup(name)
        if found and isinstance(found.held, LocalFunction):
            return self._bound(found.held, holder)
        if found is None and held.of_class.has_unseen_base:  # its method may change the instance
            held.attributes.blur()
        return found.at_most(LIKELY) if found and held.attributes.is_open else found

    def _inherited(self, parent: Parent, name: str) -> Value | None:
        found = next(filter(None, (one.attributes.get(name) for one in parent.classes)), None)
        if found and isinstance(found.held, LocalFunction):
            return self._bound(found.held, parent.instance)
        if parent.instance.held.of_class.has_unseen_base:
            blur(parent.instance)
        return found or Value(External(f"super().{name}"))

    def _bound(self, function: LocalFunction, holder: Value) -> Value:
        kinds = {one.held.name for one in function.decorators if isinstance(one.held, External)}
        if "staticmethod" in kinds:
            return Value(function)
        method = Value(function._replace(receiver=holder))
        is_property = kinds & {"property", "functools.cached_property"}
        return self.call(method, CallArguments()) if is_property else method

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.value_of(node.value)
        self.assign(node.target, value)
        return value

    # Constants and containers

    def visit_Constant(self, node: ast.Constant) -> Value:
        return wrapped(node.value)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return operators.joined([self.value_of(part) for part in node.values])

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.value_of(node.value)
        return value if node.conversion == -1 and node.format_spec is None else UNKNOWN

    def visit_List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        return Value(self.items_of(node.elts))

    visit_Tuple = visit_Set = visit_List

    def items_of(self, nodes: Sequence[ast.expr]) -> Items:
        """Return the values of a list's or a call's expressions, up to a `*rest` that we cannot see into."""
        values, is_open = [], False
        for node in nodes:
            value = self.value_of(node.value if isinstance(node, ast.Starred) else node)
            if is_open:
                blur(value)
            elif not isinstance(node, ast.Starred):
                values.append(value)
            elif isinstance(value.held, Items) and len(values) < MAX_TEXT:
                values += [item.at_most(value.certainty) for item in value.held.values]
                is_open = value.held.is_open
            else:
                is_open = True
        return Items(values, is_open)

    def visit_Dict(self, node: ast.Dict) -> Value:
        table = Value(Table())
        for key, written in zip(node.keys, node.values, strict=True):
            if key is None:
                update(table.held, self.value_of(written), CERTAIN)
            elif (name := self.value_of(key)).is_constant:
                table.held.set(name.held, self.value_of(written), name.certainty)
            else:
                blur(table, self.value_of(written))
        return table

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        holder = self.value_of(node.value)
        if isinstance(node.slice, ast.Slice) and node.slice.step is None:
            return operators.slice_of(holder, self.value_of(node.slice.lower), self.value_of(node.slice.upper))
        item = operators.item_of(holder, self.value_of(node.slice))
        return UNKNOWN if isinstance(item.held, Imported) else item

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        """One turn with unknown items stands for them all."""
        inner = Frame(self.frame.file, outer=self.frame)
        with self.within(LIKELY), self.changed(frame=inner):
            for loop in node.generators:
                self.value_of(loop.iter)
                self.assign(loop.target, UNKNOWN)
            self.value_of(node.value if isinstance(node, ast.DictComp) else node.elt)
        return UNKNOWN

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    # Operators

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return operators.binary(node.op, self.value_of(node.left), self.value_of(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.value_of(node.operand)
        if not isinstance(node.op, ast.Not):
            return computed(operator.neg, value) if isinstance(node.op, ast.USub) else UNKNOWN
        if value.is_constant:
            return computed(operator.not_, value)
        negations = {None: Value(True), UNLIKELY: Value(True, LIKELY), LIKELY: Value(False, LIKELY)}
        return Value(False) if chance(value) == CERTAIN else negations.get(chance(value), UNKNOWN)

    def visit_Compare(self, node: ast.Compare) -> Value:
        sides = [node.left, *node.comparators]
        self.is_guarded |= any(isinstance(side, ast.Name) and side.id == "__name__" for side in sides) and (
            self.frame.module.names.get("__name__") == Value("__main__")
        )
        values = [self.value_of(side) for side in sides]
        results = map(operators.compare, map(type, node.ops), values, values[1:])
        return computed(lambda *holds: all(holds), *results)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        value = self.value_of(node.values[0])
        for following in node.values[1:]:
            goes_on = chance(value) if isinstance(node.op, ast.And) else opposite(chance(value))
            if goes_on is None:
                break
            with self.within(goes_on):
                second = self.value_of(following)
            decides = chance(second) is None if isinstance(node.op, ast.And) else chance(second) == CERTAIN
            if goes_on == CERTAIN or (decides and isinstance(second.held, bool)):
                value = second
            else:
                value = either(value, second, goes_on)
        return value

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        test = self.value_of(node.test)
        first, second = chance(test), opposite(chance(test))
        if first is None or second is None:
            value = self.value_of(node.orelse if first is None else node.body)
        else:
            with self.within(first):
                chosen = self.value_of(node.body)
            with self.within(second):
                other = self.value_of(node.orelse)
            value = either(other, chosen, LIKELY) if first >= second else either(chosen, other, LIKELY)
        return value._replace(flag=value.flag or (test.flag and test.flag._replace(is_exact=False)))

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> Value:
        """The rest of a generator may never be asked for, and what it returns is not what its caller gets."""
        self.value_of(node.value)
        self.frame.returned.append((UNKNOWN, CERTAIN))
        self.reach = self.reach and min(self.reach, LIKELY)
        return UNKNOWN

    visit_YieldFrom = visit_Yield
