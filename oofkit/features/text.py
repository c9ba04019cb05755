"""Numeric features of free text: topics, sparse n-grams, and cross-fitted n-gram scores."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import Column, Encoder, FoldData, VectorizerOption
from oofkit.features.matrix import FeatureMatrix, SparseMatrix
from oofkit.tasks import TrainingTarget
from oofkit.tasks.labels import INNER_FOLD_COUNT

HASH_BITS = 22  # Twenty buckets for each kept n-gram, so few collide.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.
CHARACTER_NGRAM_SIZES = range(2, 6)  # From word endings to short words.
WORD_SEPARATOR_PATTERN = r"[^\pL\pM\pN]+"

MAX_TOPIC_COUNT = 12  # Trees gain little from further, weaker directions.
MAX_TOPIC_WORDS = 5000  # Rarer words hardly affect the leading directions.
MIN_TOPIC_WORD_TEXTS = 3  # A word in fewer texts links none of them.
MAX_TOPIC_FIT_TEXTS = 20_000  # Keeps the decomposition under a second.
MIN_TOPIC_PREFIX = 200  # In characters: about one sentence.
MIN_NGRAM_TEXTS = 2  # An n-gram of one text cannot predict another.
MAX_NGRAM_COLUMNS = 200_000  # Bounds the saved coefficients to a megabyte for each output.
MAX_BIGRAM_CORPUS_CHARACTERS = 30_000_000  # Word pairs double the time and the memory.
MAX_PREFIX_CORPUS_CHARACTERS = 4_000_000  # Each character gives four n-grams.
MIN_CHARACTER_NGRAM_PREFIX = 40  # A shorter prefix says little about its text.
SCORE_FOLD_COUNT = 5  # Each inner fold costs one more fit.
SCORE_PENALTY = 4.0  # The first penalty of `sparse-linear`.
SCORE_TOLERANCE = 1e-2  # The scores only feed another model, so a rough solve suffices.


# TF-IDF matrices of hashed word and character n-grams.
#
# Arrow splits the texts, and n-grams are formed once per distinct token rather than once per
# occurrence. scikit-learn's vectorizers loop over the occurrences in Python.


class Tokens(NamedTuple):
    """The whitespace-separated, lowercase tokens of some texts, in order."""

    text_count: int
    text_indices: Array
    token_indices: Array
    vocabulary: pa.Array


def tokenize_texts(texts: pd.Series) -> Tokens:
    """Split `texts` at whitespace. A missing text has no tokens."""
    strings = pa.table({"": texts.fillna("")})[0].cast(pa.large_string()).combine_chunks()
    token_lists = pc.ascii_split_whitespace(strings)
    encoded = token_lists.flatten().dictionary_encode()
    text_indices = token_lists.value_parent_indices().to_numpy()
    vocabulary = pc.utf8_lower(encoded.dictionary)
    return Tokens(len(texts), text_indices, encoded.indices.to_numpy(), vocabulary)


def count_words(tokens: Tokens, *, with_bigrams: bool) -> SparseMatrix:
    """Count each text's words, which are runs of letters and digits, by hash bucket."""
    word_lists = pc.split_pattern_regex(tokens.vocabulary, WORD_SEPARATOR_PATTERN)
    words = word_lists.flatten()
    word_hashes = pd.util.hash_array(words.to_numpy(zero_copy_only=False), categorize=False)
    # An empty string precedes or follows punctuation. It gets the hash 0, and is dropped.
    word_hashes[pc.binary_length(words).to_numpy() == 0] = 0
    hash_lists = pa.LargeListArray.from_arrays(word_lists.offsets, word_hashes)
    occurrences = hash_lists.take(tokens.token_indices)
    hashes = occurrences.flatten().to_numpy()
    text_indices = tokens.text_indices[occurrences.value_parent_indices().to_numpy()]
    if not (is_word := hashes != 0).all():
        text_indices = text_indices[is_word]
        hashes = hashes[is_word]
    if with_bigrams:
        is_same_text = text_indices[1:] == text_indices[:-1]
        hashes = np.r_[hashes, (hashes[:-1] * HASH_MULTIPLIER + hashes[1:])[is_same_text]]
        text_indices = np.r_[text_indices, text_indices[1:][is_same_text]]
    return _count_pairs(text_indices, _find_buckets(hashes), (tokens.text_count, 2**HASH_BITS))


def count_character_ngrams(tokens: Tokens) -> SparseMatrix:
    """Count the character n-grams within each text's space-padded tokens, by hash bucket."""
    vocabulary = tokens.vocabulary.to_pylist()
    padded_text = "".join(f" {token} " for token in vocabulary if token)
    code_points = np.frombuffer(padded_text.encode("utf-32-le"), np.uint32).astype(np.uint64)
    padded_lengths = [len(token) + 2 if token else 0 for token in vocabulary]
    token_indices = np.repeat(np.arange(len(vocabulary)), padded_lengths)
    hashes = code_points
    rows = []
    buckets = []
    for size in CHARACTER_NGRAM_SIZES:
        hashes = hashes[:-1] * HASH_MULTIPLIER + code_points[size - 1 :]
        is_same_token = token_indices[: len(hashes)] == token_indices[size - 1 :]
        rows.append(token_indices[size - 1 :][is_same_token])
        buckets.append(_find_buckets(hashes[is_same_token]))
    shape = (len(vocabulary), 2**HASH_BITS)
    ngram_counts = _count_pairs(np.concatenate(rows), np.concatenate(buckets), shape)
    shape = (tokens.text_count, len(vocabulary))
    counts = _count_pairs(tokens.text_indices, tokens.token_indices, shape) @ ngram_counts
    # The order of the vocabulary must not affect the rounding of later sums.
    counts.sort_indices()
    return counts


class TfidfWeighting:
    """Keeps the most frequent hash buckets, with sublinear TF-IDF weights and unit row norms."""

    def __init__(self, counts: SparseMatrix, min_texts: int, max_columns: int) -> None:
        frequencies = np.bincount(counts.indices)
        buckets = np.flatnonzero(frequencies >= min_texts)
        buckets = buckets[np.argsort(-frequencies[buckets], kind="stable")[:max_columns]]
        self._buckets = np.sort(buckets).astype(np.int32)
        ratios = (1 + counts.shape[0]) / (1 + frequencies[self._buckets])
        self._inverse_frequencies = (np.log(ratios) + 1).astype(np.float32)

    def transform(self, counts: SparseMatrix) -> SparseMatrix:
        """Return the weights of the kept buckets."""
        weights = counts[:, self._buckets]
        weights.data = (1 + np.log(weights.data)) * self._inverse_frequencies[weights.indices]
        norms = np.sqrt(weights.power(2).sum(axis=1))
        weights.data /= np.repeat(norms, np.diff(weights.indptr))
        return weights


def _find_buckets(hashes: Array) -> Array:
    return (hashes * HASH_MULTIPLIER >> np.uint64(64 - HASH_BITS)).astype(np.int32)


def _count_pairs(rows: Array, columns: Array, shape: tuple[int, int]) -> SparseMatrix:
    ones = np.ones(len(rows), np.float32)
    return scipy.sparse.csr_array((ones, (rows.astype(np.int32), columns)), shape)


@dataclass
class TopicEncoder:
    """Gives the length, and the word count and TF-IDF singular vectors of each text's start."""

    name: str

    def fit_transform(self, texts: pd.Series) -> list[Column]:
        """Fit the topics on a subsample of `texts`, and transform all of them."""
        from sklearn.utils.extmath import randomized_svd

        self._prefix_length = max(MAX_PREFIX_CORPUS_CHARACTERS // len(texts), MIN_TOPIC_PREFIX)
        counts = self._count_words(texts)
        sample = counts[subsample_rows(len(texts), MAX_TOPIC_FIT_TEXTS)]
        self._weighting = TfidfWeighting(sample, MIN_TOPIC_WORD_TEXTS, MAX_TOPIC_WORDS)
        weights = self._weighting.transform(sample)
        self._components = np.empty((0, weights.shape[1]), np.float32)
        if (topic_count := min(MAX_TOPIC_COUNT, min(weights.shape) - 1)) > 0:
            self._components = randomized_svd(weights, topic_count, n_iter=5, random_state=0)[2]
        return self._build_columns(texts, counts)

    def transform(self, texts: pd.Series) -> list[Column]:
        """Return the columns of `texts`."""
        return self._build_columns(texts, self._count_words(texts))

    def _count_words(self, texts: pd.Series) -> SparseMatrix:
        return count_words(tokenize_texts(texts.str[: self._prefix_length]), with_bigrams=False)

    def _build_columns(self, texts: pd.Series, counts: SparseMatrix) -> list[Column]:
        topics = enumerate((self._weighting.transform(counts) @ self._components.T).T, 1)
        return [
            Column(f"{self.name} length", texts.str.len().to_numpy(float)),
            Column(f"{self.name} words", counts.sum(axis=1)),
            *(Column(f"{self.name} topic {index}", values) for index, values in topics),
        ]


@dataclass(frozen=True)
class TextNgrams(VectorizerOption):
    """Adds the TF-IDF of each text column's word and character n-grams, as a sparse block.

    The n-grams are words, word pairs, and runs of 2 to 5 characters. In a large corpus, character
    n-grams come from the start of each text, and in a very large one only single words are used.
    The block suits `sparse-linear`. Give other models `TextScores` instead.
    """

    @override
    def create_text_encoder(self, name: str) -> NgramEncoder:
        return NgramEncoder(name)


@dataclass
class NgramEncoder:
    """The fitted n-grams of one column: a block of words, and usually one of characters."""

    name: str

    def fit_transform(self, texts: pd.Series) -> list[Column]:
        """Choose the n-grams that occur in several of `texts`, and return their weights."""
        character_count = texts.str.len().sum()
        self._has_bigrams = character_count <= MAX_BIGRAM_CORPUS_CHARACTERS
        self._prefix_length = None
        if character_count > MAX_PREFIX_CORPUS_CHARACTERS:
            self._prefix_length = MAX_PREFIX_CORPUS_CHARACTERS // len(texts)
        blocks = self._count_ngrams(texts)
        self._weightings = [
            TfidfWeighting(counts, MIN_NGRAM_TEXTS, MAX_NGRAM_COLUMNS) for counts in blocks
        ]
        return self._build_columns(blocks)

    def transform(self, texts: pd.Series) -> list[Column]:
        """Return the weights of the fitted n-grams."""
        return self._build_columns(self._count_ngrams(texts))

    def _count_ngrams(self, texts: pd.Series) -> list[SparseMatrix]:
        tokens = tokenize_texts(texts)
        word_counts = count_words(tokens, with_bigrams=self._has_bigrams)
        if self._prefix_length is not None:
            if self._prefix_length < MIN_CHARACTER_NGRAM_PREFIX or not self._has_bigrams:
                return [word_counts]
            tokens = tokenize_texts(texts.str[: self._prefix_length])
        return [word_counts, count_character_ngrams(tokens)]

    def _build_columns(self, blocks: list[SparseMatrix]) -> list[Column]:
        pairs = zip(self._weightings, blocks, strict=True)
        return [Column(self.name, weighting.transform(counts)) for weighting, counts in pairs]


@dataclass(frozen=True)
class FittedTextScores:
    """Linear scores of the sparse block. `coefficients` has the shape `(n-grams, outputs)`."""

    coefficients: Array
    intercepts: Array

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return one score per output."""
        scores = np.empty((len(matrix), 0), np.float32)
        if matrix.sparse is not None:
            scores = matrix.sparse @ self.coefficients + self.intercepts
        names = tuple(f"text score {index + 1}" for index in range(scores.shape[1]))
        return FeatureMatrix(scores, names, (0,) * len(names))


@dataclass(frozen=True)
class TextScores(Encoder):
    """Adds a ridge model's predictions from the text columns' n-grams, for dense models.

    They are cross-fitted inside the fold, so no row's score depends on its own label, and no
    training row's score depends on a validation row's label.
    """

    required_options: ClassVar = (TextNgrams(),)

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTextScores, FeatureMatrix]:
        X_train = fold.X_train
        target = fold.simplified_target
        fitted = _fit_text_scores(X_train, target)
        scores = fitted.transform(fold.matrix)
        if X_train.sparse is None:
            return fitted, scores
        fold_ids = target.inner_fold_ids // (INNER_FOLD_COUNT // SCORE_FOLD_COUNT)
        for fold_id in np.unique(fold_ids):
            rows = np.flatnonzero(fold_ids == fold_id)
            train_mask = fold_ids < fold_id if target.is_time_ordered else fold_ids != fold_id
            scores.values[rows] = target.outputs.mean(axis=0)
            if train_mask.any():
                inner = _fit_text_scores(X_train.take(train_mask), target.take(train_mask))
                scores.values[rows] = inner.transform(X_train.take(rows)).values
        return fitted, scores


def _fit_text_scores(X: FeatureMatrix, target: TrainingTarget) -> FittedTextScores:
    from sklearn.linear_model import Ridge

    if X.sparse is None:
        return FittedTextScores(np.empty(0), np.empty(0))
    outputs = target.outputs
    model = Ridge(SCORE_PENALTY, solver="sparse_cg", tol=SCORE_TOLERANCE)
    model.fit(X.sparse, outputs, sample_weight=target.sample_weight)
    coefficients = model.coef_.reshape(outputs.shape[1], -1).T
    return FittedTextScores(coefficients.astype(np.float32), np.float32(model.intercept_))
