"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's number."""

import attrs

from npuc.importers.encoder import EncoderConfig, encoder_config, tensor_name
from npuc.importers.family import Family
from npuc.importers.pooled import Dense, Pooling
from npuc.importers.settings import Settings


@attrs.frozen(kw_only=True)
class RobertaConfig(EncoderConfig):
    def classifier(self, labels: int) -> tuple[Pooling, tuple[Dense, ...]]:
        hidden = Dense("classifier.dense", self.width, tanh=True)
        return "first", (hidden, Dense("classifier.out_proj", labels))


def _read(settings: Settings) -> EncoderConfig:
    padding = settings.get("pad_token_id", 1)
    if type(padding) is not int or padding < 0:
        raise settings.wrong("pad_token_id", "must be a token's number")
    return encoder_config(settings, RobertaConfig, first_position=padding + 1)


ROBERTA = Family("roberta", "RobertaForMaskedLM", _read, tensor_name=tensor_name)
XLM_ROBERTA = Family("xlm-roberta", "XLMRobertaForMaskedLM", _read, tensor_name=tensor_name)
