"""Making formulas short."""

import ast
import re
from collections import Counter, defaultdict


class _Simplifier(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        left, right = ast.unparse(node.left), ast.unparse(node.right)
        if isinstance(node.op, ast.FloorDiv) and left == right:
            return ast.Constant(1)
        neutral = {ast.Mult: "1", ast.FloorDiv: "1", ast.Add: "0", ast.Sub: "0"}.get(type(node.op))
        if right == neutral:
            return node.left
        return node.right if left == neutral and isinstance(node.op, ast.Mult | ast.Add) else node


def tidy(formula: str) -> str | int:
    """Drop spare brackets, spaces and factors."""
    text = ast.unparse(_Simplifier().visit(ast.parse(formula, mode="eval")))
    text = re.sub(r" ([-+*/%<>]|//|==) ", r"\1", text)
    return int(text) if text.isdigit() else text


def total(terms: list[str]) -> str | int:
    """Add formulas up, and write each condition once."""
    return tidy(_sum([ast.parse(term, mode="eval").body for term in terms]))


def _sum(terms: list[ast.expr]) -> str:
    plain: Counter[str] = Counter()
    by_test: dict[str, list[ast.IfExp]] = defaultdict(list)
    for term in terms:
        if isinstance(term, ast.IfExp):
            by_test[ast.unparse(term.test)].append(term)
        elif ast.unparse(term) != "0":
            plain[ast.unparse(term)] += 1
    parts = [f"{count}*({term})" for term, count in plain.items()]
    for test, choices in by_test.items():
        parts.append(f"({_sum([one.body for one in choices])} if {test} else {_sum([one.orelse for one in choices])})")
    return "+".join(parts) or "0"
