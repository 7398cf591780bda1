"""Pretrained models from Hugging Face, their tokenizers, and text generation."""

from pullback.models._checkpoints import from_pretrained, save_pretrained
from pullback.models._generation import generate, stream
from pullback.models._pretrained import Pretrained
from pullback.models._tokenizer import Tokenizer

__all__ = ["Pretrained", "Tokenizer", "from_pretrained", "generate", "save_pretrained", "stream"]
