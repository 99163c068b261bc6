"""Check this machine and a phone, explain a device's error, or write a report to send us."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.files import replacing
from npuc.runtime.device.places import RUNNER_PLACES
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.htp.logs.catalogue import NUMBERS
from npuc.targets.htp.logs.reading import diagnostics_for
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.device.doctor import Checkup, Examination
from npuc.tools.device.doctor_report import write_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", nargs="?", type=Path, metavar="DIR", help="check this bundle too, by running it")
    add("--on", choices=RUNNER_PLACES, default="adb", help="where it is to run (default adb)")
    add("--serial", help="the phone, if adb sees several")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--error", metavar="CODE|TEXT", help="only explain this error, such as 14001")
    instead("--log", type=Path, metavar="FILE", help="only explain the errors in this log")
    instead("--report", type=Path, metavar="FILE", help="write DIR's speed and accuracy, as JSON")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    if args.log:
        from npuc.tools.explain.explaining import explain_log

        return _explain(explain_log(args.log).diagnostics, args.format)
    if args.error is not None:
        return _explain(diagnostics_for(args.error.splitlines()), args.format)
    if args.bundle and str(args.bundle).isdigit() and not args.bundle.exists():
        return _explain(diagnostics_for([str(args.bundle)]), args.format)
    bundle = Bundle.open(args.bundle.expanduser()) if args.bundle else None
    if args.report:
        if bundle is None:
            raise InputError("a report is about a bundle", help="npuc doctor DIR --report FILE")
        return _report(bundle, args)
    examination, findings = Examination(bundle, args.on, args.serial), []
    for finding in examination.findings():
        findings.append(finding.to_json())
        if args.format == "text":
            print(_lines(finding), flush=True)
    if args.format == "json":
        print_json({"ok": not examination.failed, "checks": findings})
    return int(examination.failed)


def _lines(finding: Checkup) -> str:
    more = [line for each in finding.diagnostics for line in each.render().splitlines()][1:]
    headline = f"{finding.status:8}{finding.subject:14}{finding.detail}"
    return "\n".join([headline, *(f"{'':19}{line}" for line in more)])


def _explain(known: Sequence[Diagnostic], output_format: str) -> int:
    if not known:
        raise RefusalError(
            "that shows no error that npuc knows",
            help=f"it knows QNN's usual messages, and {', '.join(map(str, sorted(NUMBERS)))}",
        )
    if output_format == "json":
        print_json({"ok": True, "diagnostics": [each.to_json() for each in known]})
    else:
        print("\n\n".join(each.render() for each in known))
    return 0


def _report(bundle: Bundle, args: argparse.Namespace) -> int:
    with replacing(args.report) as partial:
        partial.touch()  # so that a bad path is refused before the long part
        report = write_up(bundle, args.on, args.serial)
        partial.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    if args.format == "json":
        print_json(report)
    else:
        print(_summary(report))
        print(f"wrote {args.report}; it holds no serial number and no path", file=sys.stderr)
    return 0


def _summary(report: dict[str, Any]) -> str:
    speed = (
        f"load {report['load_s']:.2f} s, prefill {report['prefill_tokens_per_s']:.0f} tokens/s, "
        f"decode {report['decode_tokens_per_s']:.1f} tokens/s"
    )
    if report["on"] == "emulator":
        speed += " (on the emulator: this is not a phone's speed)"
    agreeing = f"{report['tokens_as_the_twin']} of {report['tokens']}"
    return f"{speed}\n{agreeing} tokens are the twin's choice"
