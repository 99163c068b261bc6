"""Pictures that npuc draws, each with a question and an answer, to calibrate on and to score on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.random import RandomState

from npuc.ir.arrays import Array

_NOTICE = """Harbour Library: winter opening hours

From 3 November the reading room opens at 9:30 and closes
at 18:00. On Saturdays it closes at 13:00.

Books may be kept for 21 days, and renewed twice. A late
book costs 0.25 a day, up to 8.00 in all.

The map room on the second floor is shut for repairs until
14 January. Ask at the desk, and we will fetch any sheet.

Questions? Ring 555 0142, or leave a note in the red box."""


@attrs.frozen
class Drawing:
    draw: Callable[[Any, RandomState], None]
    """With a pen of Pillow's."""
    size: tuple[int, int]
    question: str
    answer: str
    grain: float = 0
    """How rough its surfaces are, as in a photograph, in levels."""
    views: int = 1

    @functools.cached_property
    def pixels(self) -> Array:
        from PIL import Image, ImageDraw, ImageFilter

        image, random = Image.new("RGB", self.size, "white"), RandomState(sum(self.size))
        self.draw(ImageDraw.Draw(image), random)
        if not self.grain:
            return np.asarray(image)
        soft = np.asarray(image.filter(ImageFilter.GaussianBlur(1)))
        return np.asarray(np.clip(soft + self.grain * _texture(soft.shape, random), 0, 255), "u1")


def _texture(shape: tuple[int, ...], random: RandomState) -> Array:
    """Noise whose strength falls with its frequency, as nature's does, and that is mostly grey."""
    rates = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])) + 0.004
    spectra = np.fft.rfft2(random.standard_normal((4, *shape[:2]))) / rates
    grey, *tints = np.fft.irfft2(spectra, shape[:2])
    return np.asarray((grey[..., None] + 0.3 * np.stack(tints, axis=-1)) / grey.std())


def _fade(pen: Any, top: int, bottom: int, *colours: tuple[int, int, int]) -> None:
    for y, colour in enumerate(np.linspace(*colours, bottom - top).astype(int), top):  # type: ignore[call-overload]
        pen.line((0, y, pen.im.size[0], y), tuple(colour))


def _ridge(pen: Any, random: RandomState, height: int, colour: str) -> None:
    xs = np.linspace(0, pen.im.size[0], 60)
    ys = height + np.cumsum(random.normal(0, 7, len(xs)))
    pen.polygon([*zip(xs, ys, strict=True), pen.im.size, (0, pen.im.size[1])], colour)


def _countryside(pen: Any, random: RandomState) -> None:
    _fade(pen, 0, 600, (70, 130, 220), (235, 240, 250))
    pen.circle((820, 110), 52, "#ffe680")
    for height, colour in ((270, "#7d8ba3"), (360, "#4f7a3a"), (450, "#76a043")):
        _ridge(pen, random, height, colour)
    for x, y in random.uniform((520, 400), (1000, 520), (9, 2)):
        pen.rectangle((x - 5, y, x + 5, y + 50), "#4a3220")
        for dx, dy, shade in random.normal((0, -20, 85), (17, 17, 22), (70, 3)):
            pen.circle((x + dx, y + dy), 7, (25, int(shade), 30))
    pen.rectangle((150, 380, 370, 520), "#e8dcc4")
    pen.polygon((130, 380, 260, 290, 390, 380), "#a33324")
    pen.rectangle((240, 440, 285, 520), "#53351f")
    for x in (172, 310):
        pen.rectangle((x, 410, x + 40, 450), "#32465c", "white", 3)


def _pebbles(pen: Any, random: RandomState) -> None:
    """Things of every size that hide one another have much the statistics of a photograph."""
    for radius in np.sort(np.minimum(4 / random.uniform(size=4000) ** 0.6, 200))[::-1]:
        x, y = random.uniform((0, 0), pen.im.size)
        colour = random.normal((130, 115, 100), 16) + random.normal(0, 55)
        pen.ellipse((x - radius, y - 0.7 * radius, x + radius, y + radius), tuple(map(int, colour)))


def _night(pen: Any, random: RandomState) -> None:
    _fade(pen, 0, 720, (0, 0, 4), (30, 24, 60))
    pen.circle((110, 120), 34, "#f4f4e4")
    for left in range(0, 540, 68):
        pen.rectangle((left, top := random.randint(260, 520), left + 58, 720), "#0a0a0e")
        for x, y in np.argwhere(random.uniform(size=(4, 22)) < 0.35) * (13, 21) + (left, top):
            pen.rectangle((x + 6, y + 8, x + 12, y + 18), "#ffd35c")


def _notice(pen: Any, random: RandomState) -> None:
    pen.multiline_text((40, 50), _NOTICE, "black", font_size=22, spacing=10)


def _chart(pen: Any, random: RandomState) -> None:
    pen.text((130, 14), "Rain in millimetres", "black", font_size=26)
    for level in range(0, 101, 25):
        pen.line((60, 320 - 2.5 * level, 460, 320 - 2.5 * level), "#cccccc")
        pen.text((20, 310 - 2.5 * level), str(level), "black", font_size=16)
    for at, (month, rain) in enumerate({"March": 62, "April": 88, "May": 41, "June": 17}.items()):
        pen.rectangle((85 + 95 * at, 320 - 2.5 * rain, 150 + 95 * at, 320), "#1f77b4")
        pen.text((90 + 95 * at, 328), month, "black", font_size=18)


def _road_sign(pen: Any, random: RandomState) -> None:
    _fade(pen, 0, 480, (150, 170, 190), (215, 215, 210))
    _ridge(pen, random, 370, "#5a6238")
    pen.rectangle((312, 250, 328, 480), "#777777")
    pen.rounded_rectangle((140, 70, 500, 260), 18, "#0b6b3a", "white", 6)
    pen.multiline_text((175, 100), "Eastfield  12\nAirport     30", "white", font_size=50)


def _fruit(pen: Any, random: RandomState) -> None:
    _fade(pen, 0, 330, (205, 195, 175), (160, 150, 135))
    _fade(pen, 330, 600, (120, 76, 40), (175, 120, 70))
    pen.ellipse((70, 350, 530, 520), "#f2f2f0", "#3050a0", 6)
    for x, y, colour in (
        (210, 390, (200, 30, 30)),
        (370, 385, (240, 140, 20)),
        (290, 430, (120, 180, 50)),
    ):
        for radius in range(62, 4, -2):
            lit = np.minimum(np.multiply(colour, 1.35 - radius / 80), 255).astype(int)
            pen.circle((x + radius / 4, y + radius / 4), radius, tuple(lit))


def _shapes(pen: Any, random: RandomState) -> None:
    pen.rectangle((30, 40, 150, 160), "red")
    pen.circle((250, 100), 62, "blue")
    pen.polygon((350, 160, 415, 38, 480, 160), "#10a030")
    pen.text((165, 200), "2 + 5 = 7", "black", font_size=44)


CALIBRATION = (
    Drawing(
        _countryside,
        (1040, 600),
        "Describe this picture.",
        "It shows a small house with a red roof and two windows, on a green hillside. Several "
        "trees stand to its right, and the sun is shining in a blue sky above distant mountains.",
        grain=7,
        views=3,
    ),
    Drawing(
        _pebbles,
        (640, 480),
        "What is this a photo of?",
        "It looks like a close-up of pebbles or gravel, in shades of grey, brown and white.",
        grain=14,
    ),
    Drawing(
        _night,
        (540, 720),
        "What time of day is it, and how can you tell?",
        "It is night. The sky is dark, the moon is out, and the windows of the buildings are lit.",
        grain=3,
    ),
    Drawing(
        _notice,
        (680, 520),
        "When does the reading room close on Saturdays?",
        'At 13:00. The notice is headed "Harbour Library: winter opening hours".',
    ),
    Drawing(
        _chart,
        (480, 360),
        "Which month was the wettest?",
        "April, with about 88 mm of rain. The bar chart also shows March, May and June.",
    ),
)
HELD_OUT = (
    Drawing(
        _shapes,
        (512, 288),
        "List the shapes and their colours.",
        "From left to right there are a red square, a blue circle and a green triangle, on a white "
        "background. Below them is a sum, written in black: 2 + 5 = 7.",
    ),
    Drawing(
        _road_sign,
        (640, 480),
        "What does the sign say?",
        'The green road sign says "Eastfield 12" and "Airport 30", in white letters. It stands on '
        "a grey pole, in front of a field and a cloudy sky.",
        grain=8,
    ),
    Drawing(
        _fruit,
        (600, 600),
        "What is on the table?",
        "There is a white plate with a blue rim on the wooden table. It holds three round fruits: "
        "a red apple, an orange and a green apple.",
        grain=6,
    ),
)
