"""Results as JUnit XML, for CI systems: a suite for each testbench and simulator, and a case for each seed."""

import re
from collections import defaultdict
from collections.abc import Collection
from xml.etree import ElementTree

from bwgmma.tb.benches.report import kind_of
from bwgmma.tb.benches.suite import Outcome, Results


def junit_xml(results: Results) -> bytes:
    suites: dict[str, Results] = defaultdict(dict)
    for task, outcome in results.items():
        suites[f"{task.bench.name}.{task.simulator}"][task] = outcome
    root = ElementTree.Element("testsuites", _totals(results.values()), name="bwgmma sim")
    for name, runs in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", _totals(runs.values()), name=name)
        for task, outcome in runs.items():
            seconds = f"{outcome.seconds:.3f}"
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=f"seed {task.seed}", time=seconds)
            if outcome.failures:
                # XML cannot hold control characters, such as those of a tool's colours.
                text = re.sub(r"[\x00-\x08\x0b-\x1f]", "", "\n".join([*outcome.failures, f"replay: {task.replay}"]))
                tag, summary = "error" if outcome.is_broken else "failure", text.partition("\n")[0].rstrip(":")
                ElementTree.SubElement(case, tag, message=summary, type=kind_of(text)).text = text
            counts = f"{outcome.compared} values, {outcome.mismatches} mismatches, {outcome.cycles} cycles"
            ElementTree.SubElement(case, "system-out").text = counts
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _totals(outcomes: Collection[Outcome]) -> dict[str, str]:
    verdicts = [each.verdict for each in outcomes]
    counts = {"tests": len(verdicts), "failures": verdicts.count("FAILED"), "errors": verdicts.count("ERROR")}
    seconds = sum(each.seconds for each in outcomes)
    return {name: str(count) for name, count in counts.items()} | {"time": f"{seconds:.3f}"}
