"""The requests of /v1/audio/transcriptions and /v1/audio/translations, as OpenAI has them."""

from __future__ import annotations

import html
from collections.abc import AsyncGenerator

import attrs
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import JSONResponse, PlainTextResponse, Response

from npuc.tools.running.hearing import Transcript, clock
from npuc.tools.running.model import Model
from npuc.tools.serve.errors import ApiError

LARGEST_UPLOAD = 32 << 20
_TIMED = ("verbose_json", "srt", "vtt")
# The values that each field may have, or None for any. Tokens are never drawn at random.
_FIELDS = {
    **dict.fromkeys(("file", "model", "language", "prompt")),
    "response_format": ("json", "text", *_TIMED),
    "temperature": ("0", "0.0"),
    "stream": ("false",),
    "timestamp_granularities[]": ("segment",),
}


@attrs.frozen
class Transcription:
    sound: bytes
    model: str | None
    language: str | None
    prompt: str
    format: str
    translates: bool

    @staticmethod
    async def read(headers: Headers, body: bytes, translates: bool) -> Transcription:
        async def whole() -> AsyncGenerator[bytes, None]:
            yield body

        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(400, "the request must be multipart/form-data, with the audio as `file`")
        try:
            form = await MultiPartParser(headers, whole(), max_files=1, max_fields=32).parse()
        except (MultiPartException, FormParserError) as error:
            raise ApiError(400, f"the form cannot be read: {error}") from None
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise ApiError(400, "the form has no audio as `file`", "file")
            given = _texts(form)
            language, format = given.get("language"), given.get("response_format", "json")
            model, prompt = given.get("model"), given.get("prompt", "")
            return Transcription(await file.read(), model, language, prompt, format, translates)
        finally:
            await form.close()

    def answer(self, model: Model) -> Response:
        transcript = model.transcribe(
            self.sound,
            prompt=self.prompt,
            language=self.language,
            translate=self.translates,
            timestamps=self.format in _TIMED,
        )
        if self.format == "json":
            return JSONResponse({"text": transcript.text})
        if self.format == "verbose_json":
            task = "translate" if self.translates else "transcribe"
            segments = [{"id": n, **attrs.asdict(x)} for n, x in enumerate(transcript.segments)]
            facts = {"task": task, "language": transcript.language, "duration": transcript.seconds}
            return JSONResponse(facts | {"text": transcript.text, "segments": segments})
        is_plain = self.format == "text"
        return PlainTextResponse(f"{transcript}\n" if is_plain else self._subtitles(transcript))

    def _subtitles(self, transcript: Transcript) -> str:
        is_srt = self.format == "srt"
        cues, mark = [] if is_srt else ["WEBVTT\n"], "," if is_srt else "."
        for number, each in enumerate(transcript.segments, 1):
            line = " ".join(each.text.split())
            text = line if is_srt else html.escape(line, quote=False)
            cues.append(
                f"{number}\n{clock(each.start, mark)} --> {clock(each.end, mark)}\n{text}\n"
            )
        return "\n".join(cues)


def _texts(form: FormData) -> dict[str, str]:
    given = [(name, text) for name, text in form.multi_items() if isinstance(text, str) and text]
    for name, text in given:
        if name not in _FIELDS:
            raise ApiError(400, f"the field '{name}' is not implemented", name)
        if (allowed := _FIELDS[name]) and text not in allowed:
            raise ApiError(400, f"{name} can only be {', '.join(allowed)}", name)
    return dict(given)
