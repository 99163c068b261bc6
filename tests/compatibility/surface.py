"""The names that users' scripts rely on, read from a release's help."""

import re


def surface_of(npuc, npuc_opt):
    """Each command, flag, pass and option, as a line. The arguments run a command for its text."""
    helps = {
        f"npuc {command}": npuc(command, "--help")
        for command in re.findall(r"^  (\w+) ", npuc("--help"), re.MULTILINE)
    } | {"npuc-opt": npuc_opt("--help")}
    lines = {
        f"{command} {flag}"
        for command, text in helps.items()
        for entry in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", entry)
    }
    for entry in re.split(r"\n(?=\S)", npuc_opt("--list-passes")):
        name = entry.split()[0]
        options = re.findall(r"^      ([\w-]+)=<", entry, re.MULTILINE)
        lines |= {f"pass {name}", *(f"pass {name} {option}" for option in options)}
    return sorted(lines)
