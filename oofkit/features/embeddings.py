"""Pretrained sentence embeddings of text columns, run with ONNX Runtime."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import override

import joblib
import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features.base import Column, VectorizerOption
from oofkit.file_io import write_atomically
from oofkit.hashing import compute_digest, digest_file

REQUIRED_MODULES = ("onnxruntime", "tokenizers", "huggingface_hub")
TOKENIZER_FILENAME = "tokenizer.json"
MAX_CHARACTERS_PER_TOKEN = 16  # Generous, so that cutting a text early loses no token.
MAX_CACHE_BYTES = 2 * 10**9  # About a million texts.
URL_PATTERN = r"https?://\S+"

logger = logging.getLogger("oofkit")


@dataclass(frozen=True)
class TextEmbeddings(VectorizerOption):
    """Adds a pretrained sentence embedding of each text column. It needs `oofkit[text]`.

    Each distinct text is embedded once, and the result is cached beside the downloaded models.

    Parameters
    ----------
    model : str, default="Xenova/all-MiniLM-L6-v2"
        A Hugging Face repository, or a local directory, with `tokenizer.json` and an ONNX
        encoder. The embedding is the normalized mean of the encoder's token vectors.
    filename : str, default="onnx/model_quantized.onnx"
        The path of the encoder within `model`.
    max_tokens : int, default=128
        Number of leading tokens of each text that are embedded.
    """

    model: str = "Xenova/all-MiniLM-L6-v2"
    filename: str = "onnx/model_quantized.onnx"
    max_tokens: int = 128

    @staticmethod
    def get_unavailable_reason() -> str:
        """Return why embeddings cannot be computed in this environment, or an empty string."""
        if all(find_spec(name) for name in REQUIRED_MODULES):
            return ""
        return 'it needs an extra: run `pip install ".[text]"` in a clone of oofkit, on Python 3.14'

    @override
    def create_text_encoder(self, name: str) -> EmbeddingEncoder:
        return EmbeddingEncoder(name, self)

    @override
    def digest_inputs(self) -> list[str]:
        paths = (Path(self.model, name) for name in (TOKENIZER_FILENAME, self.filename))
        return [digest_file(path) for path in paths if path.is_file()]

    def fetch_files(self) -> tuple[Path, Path]:
        """Return the paths of the tokenizer and the encoder, which are downloaded only once."""
        if reason := self.get_unavailable_reason():
            raise OofkitError(f"Cannot use TextEmbeddings: {reason}.")
        model = self.model
        return fetch_model_file(model, TOKENIZER_FILENAME), fetch_model_file(model, self.filename)


def fetch_model_file(model: str, filename: str) -> Path:
    """Return a file of the directory or the Hugging Face repository `model`, downloaded once."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(model).is_dir():
        return Path(model, filename)
    if isinstance(cached_path := try_to_load_from_cache(model, filename), str):
        return Path(cached_path)
    logger.info("Downloading %s of %s from Hugging Face.", filename, model)
    return Path(hf_hub_download(model, filename))


@dataclass
class EmbeddingEncoder:
    """The embedding of one column. It refuses to run with other weights than it was fitted with."""

    name: str
    option: TextEmbeddings
    model_digest: str = ""

    def fit_transform(self, texts: pd.Series) -> list[Column]:
        """Return one column per dimension of the embedding."""
        return self.transform(texts)

    def transform(self, texts: pd.Series) -> list[Column]:
        """Return one column per dimension of the embedding."""
        option = self.option
        with wrap_user_errors(f"Embedding {self.name!r} with the model {option.model!r}"):
            paths = option.fetch_files()
            digest = "".join(map(digest_file, paths))
            self.model_digest = self.model_digest or digest
            if digest != self.model_digest:
                raise OofkitError(
                    f"The files of the embedding model {option.model!r} have changed since "
                    "training. Restore them, or train again."
                )
            # A link would use a third of a short text's tokens, and means nothing to the model.
            texts = texts.fillna("").str[: MAX_CHARACTERS_PER_TOKEN * option.max_tokens]
            codes, distinct_texts = pd.factorize(texts.str.replace(URL_PATTERN, "", regex=True))
            embeddings = _load_embeddings(distinct_texts.tolist(), paths, digest, option.max_tokens)
        dimensions = enumerate(embeddings.T, 1)
        return [Column(f"{self.name} embedding {index}", row[codes]) for index, row in dimensions]


def _load_embeddings(
    texts: list[str], paths: tuple[Path, Path], digest: str, max_tokens: int
) -> Array:
    from huggingface_hub import cached_assets_path

    directory = cached_assets_path("oofkit")
    path = directory / f"{compute_digest(texts, digest, max_tokens)}.npy"
    # Opened here rather than by NumPy, so that it is not taken for an input file of user code.
    with suppress(FileNotFoundError), path.open("rb") as file:
        return np.load(file)
    embeddings = _embed_texts(texts, paths, max_tokens)
    total_bytes = embeddings.nbytes
    for cached_path in sorted(directory.glob("*.npy"), key=os.path.getmtime, reverse=True):
        total_bytes += cached_path.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            cached_path.unlink(missing_ok=True)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as output_file:
        np.save(output_file, embeddings)
    return embeddings


def _embed_texts(texts: list[str], paths: tuple[Path, Path], max_tokens: int) -> Array:
    import onnxruntime
    from tokenizers import Tokenizer, Truncation

    tokenizer_path, encoder_path = paths
    tokenizer = Tokenizer.from_file(tokenizer_path).compile()
    truncation = Truncation(max_length=max_tokens)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(encoder_path, options, ["CPUExecutionProvider"])
    input_names = [node.name for node in session.get_inputs()]

    # A quantized model scales its activations per call, so in a batch one text affects another.
    def embed_text(text: str) -> Array:
        ids = np.array([tokenizer.encode(text, padding=None, truncation=truncation).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        token_vectors = session.run(None, {name: inputs[name] for name in input_names})[0][0]
        vector = token_vectors.sum(axis=0)
        return vector / (np.linalg.norm(vector) or 1)

    with ThreadPoolExecutor(joblib.cpu_count()) as executor:
        return np.array(list(executor.map(embed_text, texts)), np.float32)
