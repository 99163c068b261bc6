"""BERT, and the models that took its shape, such as MiniLM, E5, BGE and GTE."""

from npuc.importers.encoder import encoder_config, tensor_name
from npuc.importers.family import Family

BERT = Family("bert", "BertForMaskedLM", encoder_config, tensor_name=tensor_name)
