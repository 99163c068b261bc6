"""Saves published chat templates for NPUC_TEST_TEMPLATES: `python -m … FOLDER`."""

import json
import sys
from pathlib import Path

from huggingface_hub import errors, snapshot_download

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.3-2b-instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
)
OWN_FILE, SETTINGS = "chat_template.jinja", "tokenizer_config.json"


def template_of(model):
    folder = Path(snapshot_download(model, allow_patterns=[OWN_FILE, SETTINGS]))
    if (folder / OWN_FILE).exists():
        return (folder / OWN_FILE).read_text("utf-8")
    return json.loads((folder / SETTINGS).read_bytes())["chat_template"]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for model in MODELS:
        try:
            (folder / f"{Path(model).name}.jinja").write_text(template_of(model), "utf-8")
        except errors.HfHubHTTPError as error:
            print(f"{model} does not download: {error}", file=sys.stderr)
    sys.exit(None if any(folder.glob("*.jinja")) else "no template could be downloaded")
