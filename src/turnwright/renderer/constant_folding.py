"""Constant folding that joins the special tokens that a template builds from its own literals.

    {% set tag = ':v1' %}{{ '<eos{}>'.format(tag) }}    becomes    {{ '<eos:v1>' }}

It runs on the syntax tree before any message is rendered, so client text cannot become part of one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from jinja2 import Environment, nodes

from turnwright.tokenizer import Vocabulary
from turnwright.types.request import Role

# Methods and filters whose result depends on their arguments alone.
_TEXT_OPERATIONS = frozenset(("format", "join", "replace", "upper", "lower", "capitalize", "strip", "trim"))
_Text = nodes.Const | nodes.TemplateData


def join_fragments(tree: nodes.Template, environment: Environment, vocabulary: Vocabulary) -> None:
    """Join the literals that form special tokens in `tree`, in place. The rendered text is unchanged."""
    _ConstantFolder(tree, environment, vocabulary).fold_constants(tree, {})
    tree.set_environment(environment)


class _ConstantFolder:
    def __init__(self, tree: nodes.Template, environment: Environment, vocabulary: Vocabulary) -> None:
        self._environment = environment
        self._vocabulary = vocabulary
        self._bindings = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
        self._constants: dict[str, list[str]] = {}
        for assignment in tree.find_all(nodes.Assign):
            if (
                isinstance(assignment.target, nodes.Name)
                and (text := _get_literal_text(assignment.node)) is not None
            ):
                self._constants.setdefault(assignment.target.name, []).append(text)

    def fold_constants(self, node: nodes.Node, known: dict[str, nodes.Expr]) -> nodes.Node:
        """Fold the constants under `node`, and return it or its replacement.

        `known` has the variables that are assigned a constant exactly once, before `node` and in its scope.
        """
        if isinstance(node, nodes.Name) and node.ctx == "load" and node.name in known:
            return _copy_constant(known[node.name])
        for field, value in node.iter_fields():
            if isinstance(value, nodes.Node):
                setattr(node, field, self.fold_constants(value, known))
            elif isinstance(value, list):
                scope = dict(known)
                value[:] = [
                    self.fold_constants(item, scope) if isinstance(item, nodes.Node) else item
                    for item in value
                ]
        match node:
            case nodes.Assign(target=nodes.Name(name=name), node=nodes.Expr() as value):
                if self._bindings[name] == 1 and _is_constant(value):
                    known[name] = value
            case nodes.Expr() if _is_operation_on_constants(node):
                return self._evaluate_expression(node)
            case nodes.Output() | nodes.Concat() | nodes.Add():
                operands = list(_iter_operands(node))
                self._join_adjacent_literals(operands)
                for before, middle, after in zip(operands, operands[1:], operands[2:], strict=False):
                    self._join_around_variable(node, before, middle, after)
        return node

    def _evaluate_expression(self, node: nodes.Expr) -> nodes.Node:
        program = nodes.Template([nodes.Assign(nodes.Name("value", "store"), node)])
        program.set_lineno(node.lineno)
        try:
            value = vars(self._environment.from_string(program).module)["value"]
        except Exception:  # raised again at render time, if a request reaches this expression
            return node
        return nodes.Const(value, lineno=node.lineno) if type(value) is str else node

    def _join_adjacent_literals(self, operands: Sequence[nodes.Node]) -> None:
        run: list[_Text] = []
        for operand in (*operands, None):
            if isinstance(operand, _Text) and _get_literal_text(operand) is not None:
                run.append(operand)
                continue
            texts = [_get_literal_text(fragment) or "" for fragment in run]
            if len(run) > 1 and self._has_split_special_token(texts):
                for fragment in run:
                    _set_literal_text(fragment, "".join(texts) if fragment is run[0] else "")
            run = []

    def _join_around_variable(
        self, parent: nodes.Node, before: nodes.Node, middle: nodes.Node, after: nodes.Node
    ) -> None:
        """Rewrite `'<|' + message.role + '|>'` as a conditional over literals, one for each value of
        `middle`.
        """
        head, text, words = (
            _get_literal_text(before),
            _get_literal_text(after),
            self._get_possible_values(middle),
        )
        if not (head and text and any(self._has_split_special_token([head, word, text]) for word in words)):
            return
        # The rest of the text may start another special token, so take only the prefix that this one needs.
        starts = (text[:length] for length in range(len(text) + 1))
        tail = next(
            start
            for start in starts
            if any(self._has_split_special_token([head, word, start]) for word in words)
        )
        choice: nodes.Expr = nodes.Concat([nodes.Const(head), middle, nodes.Const(tail)])
        for word in words:
            test = nodes.Compare(middle, [nodes.Operand("eq", nodes.Const(word))])
            choice = nodes.CondExpr(test, nodes.Const(head + word + tail), choice)
        _set_literal_text(before, "")
        _set_literal_text(after, text.removeprefix(tail))
        _replace_node(parent, middle, choice.set_lineno(middle.lineno))

    def _get_possible_values(self, node: nodes.Node) -> Sequence[str]:
        """Return the possible values of `node`, if it is a role or a variable that is only assigned
        constants.
        """
        if isinstance(node, nodes.Name):
            constants = self._constants.get(node.name, [])
            return list(dict.fromkeys(constants)) if len(constants) == self._bindings[node.name] else []
        return get_args(Role) if _is_role(node) else ()

    def _has_split_special_token(self, texts: Sequence[str]) -> bool:
        """Return whether a special token crosses the boundary between two of `texts`."""

        def find_special_ids(text: str) -> list[int]:
            return [segment for segment in self._vocabulary.split(text) if isinstance(segment, int)]

        return find_special_ids("".join(texts)) != [
            token_id for text in texts for token_id in find_special_ids(text)
        ]


def _iter_operands(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yield the operands that `node` concatenates, in order."""
    if isinstance(node, nodes.Output | nodes.Concat | nodes.Add):
        for child in node.iter_child_nodes():
            yield from _iter_operands(child)
    else:
        yield node


def _replace_node(parent: nodes.Node, old: nodes.Node, new: nodes.Node) -> None:
    for field, value in parent.iter_fields():
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list):
            value[:] = [new if item is old else item for item in value]
    for child in parent.iter_child_nodes():
        if isinstance(child, nodes.Concat | nodes.Add):
            _replace_node(child, old, new)


def _get_literal_text(node: nodes.Node) -> str | None:
    match node:
        case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
            return text
    return None


def _set_literal_text(node: nodes.Node, text: str) -> None:
    setattr(node, node.fields[0], text)


def _is_role(node: nodes.Node) -> bool:
    match node:
        case nodes.Getattr(node=nodes.Name(), attr="role"):
            return True
        case nodes.Getitem(node=nodes.Name(), arg=nodes.Const(value="role")):
            return True
    return False


def _is_constant(node: nodes.Node) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple | nodes.Dict | nodes.Pair | nodes.Keyword):
        return all(map(_is_constant, node.iter_child_nodes()))
    return isinstance(node, nodes.Const)


def _is_operation_on_constants(node: nodes.Expr) -> bool:
    operands = list(node.iter_child_nodes())
    match node:
        case nodes.Call(node=nodes.Getattr(node=subject, attr=name)) if name in _TEXT_OPERATIONS:
            operands[0] = subject
        case nodes.Filter(node=nodes.Expr(), name=name) if name in _TEXT_OPERATIONS:
            pass
        case nodes.Add() | nodes.Concat() | nodes.Mod() | nodes.Getitem():
            pass
        case _:
            return False
    return all(map(_is_constant, operands))


def _copy_constant(constant: nodes.Node) -> nodes.Node:
    """Return a deep copy of `constant`. Marking mutates constants, so nodes must not be shared."""

    def copy_value(value: object) -> object:
        if isinstance(value, list):
            return [copy_value(item) for item in value]
        return _copy_constant(value) if isinstance(value, nodes.Node) else value

    return type(constant)(*(copy_value(value) for _, value in constant.iter_fields()), lineno=constant.lineno)
