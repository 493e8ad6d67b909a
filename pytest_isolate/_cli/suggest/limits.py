"""The scope in which a suite ran, and limits that leave it room."""

import math

from pytest_isolate._cli.suggest.block import SuggestedSetting, SurveyFindings, Value
from pytest_isolate._model import display
from pytest_isolate._protocol import survey_log as log

_MEMORY_HEADROOM, _LEAST_MIB = 2, 256
_TIME_HEADROOM, _LEAST_SECONDS = 5, 60


def settings(findings: SurveyFindings) -> list[SuggestedSetting]:
    return [SuggestedSetting("scope", [_scope(findings)]), _memory(findings), _timeout(findings)]


def _scope(findings: SurveyFindings) -> Value:
    first = findings.of(log.Ran)[0].nodeid
    if findings.named_scope not in ("", "auto"):
        return Value(findings.named_scope, f"as was named for this run of {first} and the rest")
    return Value("auto", f"{first} and the rest share a process only with tests that share something")


def _memory(findings: SurveyFindings) -> SuggestedSetting:
    test = max(findings.of(log.Ran), key=lambda one: one.peak_memory_bytes)
    mebibytes = _LEAST_MIB * max(1, math.ceil(test.peak_memory_bytes * _MEMORY_HEADROOM / 2**20 / _LEAST_MIB))
    return SuggestedSetting(
        "mem", [Value(f"{mebibytes}M", f"{test.nodeid} used {display.size(test.peak_memory_bytes)}")]
    )


def _timeout(findings: SurveyFindings) -> SuggestedSetting:
    spent = findings.of(log.Spent)
    if not spent:
        return SuggestedSetting("timeout", [])
    work, taken = max(spent, key=lambda one: one.seconds)
    seconds = _LEAST_SECONDS * max(1, math.ceil(taken * _TIME_HEADROOM / _LEAST_SECONDS))
    return SuggestedSetting("timeout", [Value(f"{seconds}s", f"{findings.who(work)} took {taken:.1f}s")])
