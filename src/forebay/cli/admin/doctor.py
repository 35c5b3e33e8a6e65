"""`forebay doctor` checks Redis, the servers and the workers, and prints what to mend."""

import typer

from forebay.cli import flags
from forebay.humanize import counted
from forebay.terminal import say, say_json


def doctor(
    server: flags.Servers = None,
    redis_url: flags.RedisUrl = None,
    model: flags.Model = None,
    as_json: flags.Json = False,
) -> None:
    """Check the settings, Redis, the servers, the model and the workers, and say what to do. It changes nothing."""
    from forebay.doctor.checks import examine

    findings = []
    for finding in examine(servers=flags.joined(server), redis_url=redis_url, model=model):
        findings.append(finding)
        if not as_json:
            say(f"{finding.level:<9}{finding.check:<13}{finding.found}")
            if finding.advice:
                say(f"{'':<22}{finding.advice}")
    if as_json:
        say_json(
            {"findings": [{"level": f.level, "check": f.check, "found": f.found, "advice": f.advice} for f in findings]}
        )
    else:
        levels = [finding.level for finding in findings]
        say(f"{counted(levels.count('problem'), 'problem')}, {counted(levels.count('warning'), 'warning')}.")
    raise typer.Exit(max(finding.exit_code for finding in findings))
