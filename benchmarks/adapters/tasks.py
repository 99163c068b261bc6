"""Two small tasks, made from seeded templates. No held-out item is among those trained on."""

import calendar
import random
from collections.abc import Callable
from typing import TypeAlias

Item: TypeAlias = tuple[str, str]
TRAINED, HELD_OUT = 320, 200

_DATES = (
    "{month} {day}, {year}",
    "{day} {month} {year}",
    "the {nth} of {month}, {year}",
    "{short} {nth} {year}",
    "{day}/{number}/{year}",
    "{year}, on {month} {nth}",
)
_ROOMS = "kitchen,garage,attic,bedroom,study,cellar,porch,hall,nursery,bathroom,shed,lounge"
_THINGS = "light,fan,heater,radio,lamp,camera,kettle,speaker,alarm,humidifier"
_ORDERS = {
    "on": ("Turn on the {0} in the {1}", "I need the {1} {0} running", "Start the {1} {0}, please"),
    "off": ("Kill the {1} {0}", "In the {1}, switch the {0} off", "Can you stop the {1}'s {0}?"),
    "ask": ("Is the {1} {0} on?", "Did I leave the {0} on in the {1}?", "Check the {1} {0}"),
}


def _date(draw: random.Random) -> Item:
    year, number, day = draw.randint(1700, 2099), draw.randint(1, 12), draw.randint(1, 28)
    ending = "th" if day in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    names = {"month": calendar.month_name[number], "short": calendar.month_abbr[number]}
    text = draw.choice(_DATES).format(
        year=year, number=number, day=day, nth=f"{day}{ending}", **names
    )
    return text, f"{year}-{number:02}-{day:02}"


def _order(draw: random.Random) -> Item:
    thing, room = draw.choice(_THINGS.split(",")), draw.choice(_ROOMS.split(","))
    action = draw.choice([*_ORDERS])
    return draw.choice(_ORDERS[action]).format(thing, room), f"{action}({room}.{thing})"


TASKS: dict[str, Callable[[random.Random], Item]] = {"dates": _date, "orders": _order}


def items(task: str) -> tuple[list[Item], list[Item]]:
    """Those to train on, and those held out."""
    draw, found = random.Random(0), dict[Item, None]()
    while len(found) < TRAINED + HELD_OUT:
        found[TASKS[task](draw)] = None
    return [*found][:TRAINED], [*found][TRAINED:]


def chat(question: str) -> list[dict[str, str]]:
    """Both tasks have one system message, so only the adapter says which is wanted."""
    return [{"role": "system", "content": "Convert."}, {"role": "user", "content": question}]
