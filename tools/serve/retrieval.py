"""The requests of /v1/embeddings, as OpenAI has it, and /v1/rerank, as Cohere and Jina have it."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from npuc.ir.options import declared
from npuc.tools.running.reading import Reader, Reading, ranking
from npuc.tools.serve.answers import Document
from npuc.tools.serve.errors import ApiError
from npuc.tools.serve.requests import Fields

MOST_TEXTS = 2048


class Retrieval(Fields):
    setting_names: ClassVar[tuple[str, ...]] = (*declared(Reading),)

    def reading(self, defaults: Mapping[str, Any]) -> Reading:
        given = {name: v for name, v in (self.model_extra or {}).items() if v is not None}
        own = {name: given[name] for name in self.setting_names if name in given}
        has_prompt = own.keys() & {"prompt", "prompt_name"}
        usual = {k: v for k, v in defaults.items() if not (has_prompt and k.startswith("prompt"))}
        return Reading.of(usual | own)

    def answer(self, reader: Reader, reading: Reading) -> Document:
        raise NotImplementedError


class Embeddings(Retrieval):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None

    def answer(self, reader: Reader, reading: Reading) -> Document:
        given = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        results = reader.embed(_counted([given] if is_one else [*given], "input"), reading)
        vectors = (
            base64.b64encode(row.astype("<f4").tobytes()).decode()
            if self.encoding_format == "base64"
            else row.tolist()
            for row in results.rows
        )
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
        usage = {"prompt_tokens": results.tokens, "total_tokens": results.tokens}
        return {"object": "list", "data": data, "usage": usage}


class Rerank(Retrieval):
    query: str
    documents: list[Any]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None

    def answer(self, reader: Reader, reading: Reading) -> Document:
        texts = [
            each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each
            for each in _counted(self.documents, "documents")
        ]
        results = reader.rerank(self.query, texts, reading)
        ranked = [
            {"index": index, "relevance_score": float(results.rows[index])}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in ranking(results.rows)[: self.top_n]
        ]
        usage = {"prompt_tokens": results.tokens, "total_tokens": results.tokens}
        return {"results": ranked, "usage": usage}


def _counted(items: list[Any], field: str) -> list[Any]:
    if not 0 < len(items) <= MOST_TEXTS:
        raise ApiError(400, f"{field} must hold 1 to {MOST_TEXTS} texts, not {len(items)}", field)
    return items
