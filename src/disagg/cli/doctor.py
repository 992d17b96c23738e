"""`disagg doctor`."""

import dataclasses

from disagg.cli.output import console, print_json
from disagg.config.schema import Config
from disagg.verify.doctor import findings
from disagg.verify.machine import gather_facts


def run_doctor(config: Config, as_json: bool) -> bool:
    """Whether there is no problem. A warning costs only speed."""
    found = findings(gather_facts(config), config)
    if as_json:
        print_json({"findings": [dataclasses.asdict(finding) for finding in found]})
    else:
        out = console()
        for finding in found:
            out.print(f"{finding.state:8}{finding.check:12}{finding.found}")
            if finding.remedy:
                out.print(f"{'':20}{finding.remedy}")
    return all(finding.state != "problem" for finding in found)
