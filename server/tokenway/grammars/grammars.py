"""A client's regex, choices or grammar, measured and rewritten for every grammar library.

Whatever does not lead back to itself becomes a pattern, for which masks are quick to find.
"""

from collections.abc import Iterator
from itertools import groupby

from tokenway.core.grammar import Grammar, Literal, Many, Pattern, Rule, one_of, series
from tokenway.grammars import regex, regex_syntax
from tokenway.grammars.ambiguity import check_ambiguity
from tokenway.grammars.budget import Budget
from tokenway.grammars.grammar_syntax import read_rules
from tokenway.grammars.regex import Choice, Reference, Regex, Repeat, Sequence, UnsupportedPattern

_DEEPEST = 64
_RULE_SIZE = 20


def from_choices(choices: list[str], budget: Budget) -> Grammar:
    """They cost what an `enum` does."""
    budget.spend(len(choices) + len(choices) ** 2 // 2000 + sum(map(len, choices)) // 32)
    return one_of(*(Literal(text) if text else "" for text in dict.fromkeys(choices)))


def from_regex(pattern: str, budget: Budget) -> Grammar:
    """It leaves lookaheads to the check."""
    budget.check_pattern(pattern)
    return _pattern(regex.without_lookaheads(regex_syntax.parse(pattern, anchored=True)), budget)


def from_grammar(text: str, budget: Budget) -> Grammar:
    start, written = read_rules(text, budget)
    rules = {name: _without_open_recursion(name, tree) for name, tree in written.items()}
    used = {name: set(_references(tree)) for name, tree in rules.items()}
    reached = {name: _reached(used[name], used, budget) for name in _reached({start}, used, budget)}
    recursive = {name: Rule() for name in sorted(reached) if name in reached[name]}

    def inlined(tree: Regex, depth: int = 0) -> Regex:
        budget.spend(1)
        if depth > _DEEPEST:
            raise UnsupportedPattern(f"its rules and groups are nested over {_DEEPEST} deep")
        match tree:
            case Reference(name) if name not in recursive:
                return inlined(rules[name], depth + 1)
            case Sequence(items):
                return regex.joined(*(inlined(item, depth + 1) for item in items))
            case Choice(items):
                return Choice(tuple(inlined(item, depth + 1) for item in items))
            case Repeat(item, fewest, most):
                return Repeat(inlined(item, depth + 1), fewest, most)
        return tree

    def convert(tree: Regex) -> Grammar:
        match tree:
            case Reference(name):
                budget.spend(_RULE_SIZE)
                return recursive[name]
            case Sequence(items) if _refers(tree):
                runs = [(refers, [*run]) for refers, run in groupby(items, _refers)]
                parts = [
                    p for refers, run in runs for p in (run if refers else [regex.joined(*run)])
                ]
                return series(*map(convert, parts))
            case Choice(items) if _refers(tree):
                return one_of(*map(convert, items))
            case Repeat(item, fewest, most) if _refers(tree):
                before, inner = budget.spent, convert(item)
                budget.spend((budget.spent - before + _RULE_SIZE) * (most or fewest))
                return Many(inner, fewest, most)
        return _pattern(tree, budget)

    root, bodies = inlined(Reference(start)), {name: inlined(rules[name]) for name in recursive}
    _check_ends(bodies, budget)
    for name, rule in recursive.items():
        rule.body = convert(bodies[name])
    grammar = convert(root)
    check_ambiguity(root, bodies, budget)
    return grammar


def _pattern(tree: Regex, budget: Budget) -> Grammar:
    if (kept := regex.restrict(tree, lambda characters: characters)) is None:
        raise UnsupportedPattern("a part of it matches nothing")
    budget.spend_once(kept, regex.cost(kept))
    return Pattern(source) if (source := regex.source(kept)) else ""


def _references(tree: Regex) -> Iterator[str]:
    return (node.name for node in regex.nodes(tree) if isinstance(node, Reference))


def _refers(tree: Regex) -> bool:
    return any(_references(tree))


def _reached(names: set[str], used: dict[str, set[str]], budget: Budget) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        if (name := pending.pop()) not in used:
            raise UnsupportedPattern(f"it has no rule {name[:64]!r}")
        budget.spend_steps(1 + len(used[name]) // 4)
        pending += used[name] - found
        found |= used[name]
    return found


def _branches(tree: Regex) -> list[tuple[Regex, ...]]:
    match tree:
        case Choice(items):
            return [branch for item in items for branch in _branches(item)]
        case Repeat(item, 0, 1):
            return [*_branches(item), ()]
        case Sequence(items):
            return [items]
    return [(tree,)]


def _without_open_recursion(name: str, tree: Regex) -> Regex:
    """`e ::= e "+" e | "-" e | n` becomes `"-"* n ("+" "-"* n)*`, which is read in one way only."""
    itself = Reference(name)
    kinds: dict[tuple[bool, bool], list[Regex]] = {}
    for items in _branches(tree):
        if items != (itself,):
            begins, ends = items[:1] == (itself,), items[-1:] == (itself,)
            inner = regex.joined(*items[begins : len(items) - ends])
            kinds.setdefault((begins, ends), []).append(inner)
    if (False, False) not in kinds or len(kinds) == 1:
        return tree

    def any_number(begins: bool, ends: bool, *then: Regex) -> Regex:
        if not (found := kinds.get((begins, ends))):
            return regex.joined()
        return Repeat(regex.joined(Choice(tuple(found)), *then), 0, None)

    plain = Choice(tuple(kinds[False, False]))
    operand = regex.joined(any_number(False, True), plain, any_number(True, False))
    return regex.joined(operand, any_number(True, True, operand))


def _check_ends(bodies: dict[str, Regex], budget: Budget) -> None:
    ending: set[str] = set()

    def can_end(tree: Regex) -> bool:
        budget.spend_steps()
        match tree:
            case Reference(name):
                return name in ending
            case Sequence(items):
                return all(map(can_end, items))
            case Choice(items):
                return any(map(can_end, items))
            case Repeat(item, fewest, _):
                return not fewest or can_end(item)
        return True

    while left := [name for name in bodies if name not in ending]:
        if not (proven := [name for name in left if can_end(bodies[name])]):
            raise UnsupportedPattern(f"the rule {left[0][:64]!r} has no end")
        ending.update(proven)
