"""From many builds of one family to its blueprint: formulas that hold in all of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from preflight.sizing.model.config_values import INDEX
from preflight.sizing.model.expressions import names_in
from tools.blueprints.formulas import tidy, total
from tools.blueprints.observing import Observation, Weight, Weights
from tools.blueprints.roles import last_word, linear_role, norm_role

MAX_DEPTH = 6


class Case(NamedTuple):
    """One layer of one build, or what lies outside its layers."""

    answers: tuple[bool, ...]  # to each of the learner's conditions
    weights: Weights


class Learner:
    """Grows a decision tree for each formula that differs between builds, over the tests that the builds made."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._observations = observations
        conditions = dict.fromkeys(text for observation in observations for text in _conditions(observation))
        self._conditions = [text for text in conditions if any(one.works_out(text) is not None for one in observations)]
        self._fixed = [
            {text: bool(one.works_out(text)) for text in self._conditions if INDEX not in names_in(text)}
            for one in observations
        ]

    def outer(self) -> dict[str, Any]:
        """Sum what lies outside the layers, by what it is."""
        cases = [self._case(number, None, one.outer) for number, one in enumerate(self._observations)]
        sums: dict[str, list[str]] = defaultdict(list)
        found: dict[str, Any] = {}
        for name, weight in _all_weights(cases).items():
            if weight.kind == "embedding":
                found["vocabulary"] = [tidy(self._side(cases, name, axis)) for axis in (0, 1)]
            group = "head" if weight.kind == "head" else "projector" if _is_projector(name) else "outer"
            sums[group].append(self._size(cases, name))
        return found | {group: total(terms) for group, terms in sums.items()}

    def stacks(self) -> list[dict[str, Any]]:
        """Describe each list of layers."""
        paths = dict.fromkeys(path for one in self._observations for path in one.stacks)
        return [stack for path in paths if len(stack := self._stack(path)) > 1]

    def _stack(self, path: str) -> dict[str, Any]:
        lengths, cases = [], []
        for number, one in enumerate(self._observations):
            length, layers = one.stacks.get(path, ("0", []))
            lengths.append((self._case(number, None, {}).answers, length))
            cases += [self._case(number, index, layer) for index, layer in enumerate(layers)]
        cases = list({(case.answers, tuple(case.weights.items())): case for case in cases}.values())
        stack: dict[str, Any] = {"layers": tidy(self._tree(lengths))}
        linears, sums = [], defaultdict(list)
        for name, weight in _all_weights(cases).items():
            siblings = next(case.weights for case in cases if name in case.weights)
            if _is_projector(path):
                sums["projector"].append(self._size(cases, name))
            elif weight.kind == "linear" and (role := linear_role(name, siblings)):
                linears.append(self._linear(cases, name, role))
            else:
                sums[norm_role(name, siblings)].append(self._size(cases, name))
        return (
            stack | ({"linears": linears} if linears else {}) | {group: total(terms) for group, terms in sums.items()}
        )

    def _linear(self, cases: list[Case], name: str, role: str) -> list[Any]:
        copies = self._tree([(one.answers, one.weights[name].copies if name in one.weights else "0") for one in cases])
        sides = [tidy(self._side(cases, name, axis)) for axis in (0, 1)]
        is_wide = [bool(re.search("intermediate|ffn", str(side))) for side in sides]
        if is_wide == [role != "down", role == "down"] and role in ("gate", "up", "gate_up", "down"):
            sides.reverse()  # a tensor of all experts may be stored either way round
        return [last_word(name), role, *sides, tidy(copies)]

    def _side(self, cases: list[Case], name: str, axis: int) -> str:
        return self._tree([(case.answers, case.weights[name].sides[axis]) for case in cases if name in case.weights])

    def _size(self, cases: list[Case], name: str) -> str:
        return self._tree([(case.answers, _product(case.weights.get(name))) for case in cases])

    def _case(self, number: int, index: int | None, weights: Weights) -> Case:
        fixed, observation = self._fixed[number], self._observations[number]
        answers = (
            fixed[text] if text in fixed else index is not None and bool(observation.works_out(text, index))
            for text in self._conditions
        )
        return Case(tuple(answers), weights)

    def _tree(self, examples: list[tuple[tuple[bool, ...], str]], depth: int = 0) -> str:
        """Split on the condition that leaves the fewest different formulas on its two sides."""
        examples = list(dict.fromkeys(examples))
        formulas = Counter(formula for _, formula in examples)
        splits = []
        for number, condition in enumerate(self._conditions if len(formulas) > 1 and depth < MAX_DEPTH else ()):
            yes = [example for example in examples if example[0][number]]
            no = [example for example in examples if not example[0][number]]
            if yes and no:
                splits.append((_impurity(yes) + _impurity(no), condition, yes, no))
        if not splits:
            return formulas.most_common(1)[0][0]
        _, condition, yes, no = min(splits, key=lambda split: split[0])
        if_yes, if_no = self._tree(yes, depth + 1), self._tree(no, depth + 1)
        return if_yes if if_yes == if_no else f"({if_yes} if {condition} else {if_no})"


def _impurity(examples: list[tuple[tuple[bool, ...], str]]) -> float:
    counts = Counter(formula for _, formula in examples)
    return len(examples) - sum(count**2 for count in counts.values()) / len(examples)


def _conditions(observation: Observation) -> list[str]:
    """Add to the tests on numbers those that cannot be overheard: on None, booleans, text and lists."""
    found = []
    for key in [*observation.keys, "tie_word_embeddings"]:
        value = observation.value(key)
        if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            found += [f"{key}[{INDEX}]=={item!r}" for item in dict.fromkeys(value)]
        elif isinstance(value, list | tuple):
            found += [f"{INDEX} in {key}"]
        elif isinstance(value, str):
            found += [f"{key}=={value!r}"]
        found += [key, f"{key} is None"]
    # Of conditions that explain the builds equally well, the first is taken.
    return [*(text for text in observation.conditions if "e-" not in text and "inf" not in text), *found]


def _all_weights(cases: list[Case]) -> Weights:
    return {name: weight for case in cases for name, weight in case.weights.items()}


def _is_projector(path: str) -> bool:
    return re.search("merger|projector|connector", path) is not None


def _product(weight: Weight | None) -> str:
    if weight is None:
        return "0"
    return "(" + ("*".join(side for side in (weight.copies, *weight.sides) if side != "1") or "1") + ")"
