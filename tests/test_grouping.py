"""Random module trees, against a plain and slow statement of the precedence rule."""

import fnmatch
import math
import random

import pytest
from helpers import box, build, by_name, problem, values
from torch import nn

from paramgroups import ConfigError

GROUPS, RULES = {"a": 2, "b": 3, "c": 5}, {"r": 7, "s": 11}  # primes, so that the product tells what applied


def random_tree(rng, pool, depth=0):
    if pool and rng.random() < 0.08:
        return rng.choice(pool)
    module = box(**dict.fromkeys(rng.sample(["u", "v", "w"], rng.randint(0, 2)), (1,)))
    for name in rng.sample(["x", "y", "z", "x1"], rng.randint(0, 3) if depth < 3 else 0):
        setattr(module, name, random_tree(rng, pool, depth + 1))
    for parameter in module.parameters(recurse=False):
        parameter.requires_grad_(rng.random() > 0.1)
    keys = [
        "self",
        *(name for name, _ in module.named_parameters()),
        *(name for name, _ in module.named_modules() if name),
    ]
    names = [*GROUPS, *RULES, "default"]
    module.param_groups = {key: rng.choice(names) for key in rng.sample(keys, min(len(keys), rng.randint(0, 3)))}
    pool.append(module)
    return module


def annotations_over(model, name):
    """Nearest first: the parameter, then its module and so on upward; for each, the innermost annotation first."""
    parts = name.split(".")
    for target in range(len(parts), -1, -1):
        for source in range(min(target, len(parts) - 1), -1, -1):
            tags = model.get_submodule(".".join(parts[:source])).param_groups
            if (key := ".".join(parts[source:target]) or "self") in tags:
                yield tags[key]


def hits(glob, names):
    patterns = [glob, glob[2:]] if glob and glob.startswith("*.") else [glob] if glob else []
    heads = [".".join(name.split(".")[:end]) for name in names for end in range(1, name.count(".") + 2)]
    return any(fnmatch.fnmatchcase(head, pattern) for head in heads for pattern in patterns)


def expected_lr(model, names, groups, rules):
    """None where two groups claim the tensor only through different names."""
    rankings = []
    for name in names:
        claims = [group for group in reversed(groups) if hits(groups[group]["match"], [name])]
        claims += [tag for tag in annotations_over(model, name) if tag not in RULES]
        rankings.append([c for c in claims if c == "default" or not hits(groups[c]["exclude"], names)] + ["default"])
    rivals = {ranking[0] for ranking in rankings} - {"default"}

    def beats(one, other):
        return any(ranking[0] == one and other in ranking for ranking in rankings)

    winners = [one for one in rivals if all(beats(one, other) and not beats(other, one) for other in rivals - {one})]
    if rivals and not winners:
        return None
    tagged = {tag for name in names for tag in annotations_over(model, name)}
    applied = [
        r for r in rules if (r in tagged or hits(rules[r]["match"], names)) and not hits(rules[r]["exclude"], names)
    ]
    return (GROUPS[winners[0]] if winners else 1) * math.prod(RULES[rule] for rule in applied)


@pytest.mark.parametrize("seed", range(300))
def test_random_trees_follow_the_rule(seed):
    rng = random.Random(seed)
    model = random_tree(rng, [])
    model.always = nn.Parameter(box(w=(1,)).w.detach())

    def entry():
        globs = ["x", "y.*", "*.w", "*.x", "z.?.u", "*1*", "*.y.[uv]", *[None] * 7]
        return {"match": rng.choice(globs), "exclude": rng.choice(globs), "optional": True}

    groups = {name: {**entry(), "lr": GROUPS[name]} for name in rng.sample(list(GROUPS), 3)}
    rules = {name: {**entry(), "lr_mult": factor} for name, factor in RULES.items()}
    names_of = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names_of.setdefault(parameter, []).append(name)
    expected = {names[0]: expected_lr(model, names, groups, rules) for names in names_of.values()}
    if None in expected.values():
        with pytest.raises(ConfigError, match="one tied tensor"):
            build(model, lr=1, groups=groups, rules=rules)
        return
    optimizer, _ = build(model, lr=1, groups=groups, rules=rules)
    assert by_name(optimizer, "lr") == expected
    assert sorted(id(p) for group in optimizer.param_groups for p in group["params"]) == sorted(map(id, names_of))
    assert all(group["params"] for group in optimizer.param_groups)
    order = ["default", *groups]
    places = [order.index(group["group"]) for group in optimizer.param_groups]
    assert places == sorted(places)


def tied(order):
    members = {"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)}
    members["head"].weight = members["embed"].weight
    return box(**{name: members[name] for name in order}, other=(1,))


@pytest.mark.parametrize("order", [("embed", "head"), ("head", "embed")])
def test_a_tied_head(order):
    head, embed = {"match": "head", "lr": 0.01}, {"match": "embed", "lr": 0.02}
    name = f"{order[0]}.weight"
    assert values(tied(order), "lr", groups={"out": head}) == {"other": 0.1, name: 0.01}
    text = problem(tied(order), groups={"inp": embed, "out": head})
    assert '"embed.weight" (in group inp) and "head.weight" (in group out)' in text
    assert "groups.out.exclude: head.weight" in text
    settled = {"inp": embed, "out": {**head, "exclude": "head.weight", "optional": True}}
    assert values(tied(order), "lr", groups=settled)[name] == 0.02
    assert values(tied(order), "lr", groups={"all": {"match": "*"}, "out": head})[name] == 0.01
    assert values(tied(order), "lr", rules={"r": {"match": ["embed", "head"], "lr_mult": 2}})[name] == 0.2
