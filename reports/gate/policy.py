"""A gate's policy, and reading one from TOML."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path
from typing import Any

from npubench.errors import InputError
from npubench.reports.gate.float_model import FLOAT_CHANGE
from npubench.reports.gate.limits import BY_KEY, VERDICTS
from npubench.reports.result import Run

_SELECTORS = ("workload", "backend", "variant", "output")
_KEYS = (*_SELECTORS, "skip", "min_verdict", FLOAT_CHANGE, *BY_KEY)


@dataclass(frozen=True, eq=False)
class Rule:
    """A limit of False lifts what an earlier rule or a default set."""

    name: str
    selectors: dict[str, str]
    limits: dict[str, Any]
    skip: bool

    def selects(self, run: Run, output: str | None = None) -> bool:
        names = {
            "workload": run.workload,
            "backend": run.backend,
            "variant": run.variant or "",
            "output": output,
        }
        # A tensor's name may hold brackets, which a pattern would misread.
        return all(
            (name := names[key]) is not None and fnmatchcase(name, pattern.replace("[", "[[]"))
            for key, pattern in self.selectors.items()
        )


@dataclass(frozen=True)
class Policy:
    """Later rules win. With no rules, the default tolerances guard accuracy."""

    rules: tuple[Rule, ...] = ()

    def skips(self, run: Run, output: str | None = None) -> bool:
        return any(rule.skip and rule.selects(run, output) for rule in self.rules)

    def has_floor(self, run: Run) -> bool:
        """Whether a limit that needs no baseline applies to the run."""
        return any(
            limit is not False and not _is_relative(key)
            for rule in self.rules
            if any(rule.selects(run, name) for name in (None, *(it.name for it in run.outputs)))
            for key, limit in rule.limits.items()
        )

    def require_absolute(self) -> None:
        """Refuse a policy that cannot work without a baseline."""
        if not self.rules:
            raise InputError("There is nothing to check against. Give --baseline, --policy or both.")
        for rule in self.rules:
            for key, limit in rule.limits.items():
                if limit is not False and _is_relative(key):
                    raise InputError(f"{key} in {rule.name} is a change from a baseline. Give --baseline.")


def _is_relative(key: str) -> bool:
    return key == FLOAT_CHANGE or (key in BY_KEY and key == BY_KEY[key].regression)


def load_policy(path: str | Path) -> Policy:
    try:
        content = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the policy {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The policy {path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The policy {path} is not valid TOML: {error}.") from None
    tables = content.pop("rule", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"In {path}, start each rule with [[rule]], in double brackets.")
    rules = [parse_rule(content, f"the top of {path}")] if content else []
    rules += [parse_rule(table, f"rule {number} of {path}") for number, table in enumerate(tables, 1)]
    if not rules:
        raise InputError(f"The policy {path} sets no limit. Add one, such as min_cosine = 0.99.")
    return Policy(tuple(rules))


def parse_rule(table: Mapping[str, Any], name: str) -> Rule:
    for key, value in table.items():
        if key not in _KEYS:
            near = get_close_matches(key.lower(), (*_KEYS, "rule"), n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(_KEYS)}."
            raise InputError(f"Unknown key {key!r} in {name}. {hint}")
        if wanted := _fault(key, value):
            raise InputError(f"{key} in {name} cannot be {value!r}. Give {wanted}.")
    selectors = {key: table[key] for key in _SELECTORS if key in table}
    limits = {key: value for key, value in table.items() if key not in (*_SELECTORS, "skip")}
    rule = Rule(name, selectors, limits, table.get("skip", False))
    if rule.skip == bool(limits):
        raise InputError(f"Give either a limit or skip = true in {name}.")
    for key in limits if "output" in selectors else ():
        if key == "min_verdict" or (key in BY_KEY and BY_KEY[key].of == "run"):
            raise InputError(f"{key} is about a whole run. Move it out of {name}, which names an output.")
    return rule


def _fault(key: str, value: Any) -> str | None:
    """What the key wants, if the value is not that."""
    if key in _SELECTORS:
        return None if isinstance(value, str) else "one name in quotes, in which * stands for any text"
    if key == "skip":
        return None if isinstance(value, bool) else "true or false"
    if value is False:
        return None
    if key == "min_verdict":
        return None if value in VERDICTS else f"one of {', '.join(VERDICTS)}"
    low, high = BY_KEY[key].span if key in BY_KEY else (0, inf)
    low = 0 if _is_relative(key) else low
    if isinstance(value, int | float) and value is not True and low <= value <= high and value < inf:
        return None
    return f"a number, without quotes, {f'from {low} to {high}' if high < inf else f'of {low} or more'}"
