"""N-grams, cross-fitted text scores and embeddings."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables
from model_candidates import TWO_FOLDS
from onnx import TensorProto, helper, numpy_helper, save_model
from sklearn.feature_extraction.text import TfidfVectorizer
from tokenizers import Tokenizer, models, pre_tokenizers

from oofkit import OofkitError
from oofkit.features import (
    FoldData,
    TextEmbeddings,
    TextNgrams,
    TextScores,
    Vectorizer,
    find_text_columns,
    text,
)
from oofkit.features.vectorizer import VectorizerConfig
from oofkit.tasks import Logistic, TrainingTarget

WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice([*"aeéklnrs"], (120, 6))]


def make_reviews(row_count, seed=0):
    """Return texts of seven words, and whether most of them are from the first half of `WORDS`."""
    indices = np.random.default_rng(seed).integers(0, len(WORDS), (row_count, 7))
    reviews = pd.Series([" ".join(WORDS[index] for index in row) for row in indices])
    return reviews, ((indices < len(WORDS) / 2).mean(axis=1) > 0.5).astype(int)


def make_review_workspace(row_count=900, settings=""):
    train, test, sample = make_tables(row_count=row_count)
    train["review"], train["y"] = make_reviews(len(train))
    test["review"], _ = make_reviews(len(test), seed=1)
    return create_workspace((train, test, sample), "auc", settings=settings + TWO_FOLDS)


def create_ngram_vectorizer():
    return Vectorizer(VectorizerConfig(text_columns=("review",), options=(TextNgrams(),)))


def save_embedding_model(directory):
    """Write a real ONNX encoder, whose first dimension tells the two halves of `WORDS` apart."""
    directory.mkdir(exist_ok=True)
    vocabulary = {word: index for index, word in enumerate([*WORDS, "[UNK]"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(directory / "tokenizer.json")
    vectors = np.ones((len(WORDS) + 1, 2), np.float32)
    vectors[len(WORDS) // 2 :, 0] = -1
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], ["output"])],
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, None])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, [1, None, 2])],
        [numpy_helper.from_array(vectors, "vectors")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    save_model(model, directory / "model.onnx")
    return TextEmbeddings(str(directory), "model.onnx")


def test_ngram_similarities_equal_those_of_scikit_learn():
    reviews = make_reviews(60)[0].str.replace(" ", ", ", n=1).str.capitalize()
    weights = create_ngram_vectorizer().fit_transform(reviews.to_frame("review")).sparse
    expected = 0
    for options in ({"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}):
        block = TfidfVectorizer(min_df=2, sublinear_tf=True, **options).fit_transform(reviews)
        expected += (block @ block.T).toarray()
    np.testing.assert_allclose((weights @ weights.T).toarray(), expected, atol=0.02)


@pytest.mark.parametrize("corpus_limit", [10**6, 2700, 100])
def test_ngram_transform_of_irregular_texts_equals_fit_transform(corpus_limit, monkeypatch):
    monkeypatch.setattr(text, "MAX_PREFIX_CORPUS_CHARACTERS", corpus_limit)
    reviews = [None, "", "  ", "?!", "é", "地震 🙂", *make_reviews(60)[0]]
    frame = pd.DataFrame({"review": reviews})
    vectorizer = create_ngram_vectorizer()
    expected = vectorizer.fit_transform(frame).sparse.toarray()
    for index in range(8):
        row = vectorizer.transform(frame[index : index + 1]).sparse.toarray()
        np.testing.assert_array_equal(row[0], expected[index])


def test_text_scores_give_a_dense_model_the_signal_of_single_words():
    workspace = make_review_workspace()
    plain_score = workspace.train("lightgbm", params=QUICK_PARAMS).score
    result = workspace.train("lightgbm", params=QUICK_PARAMS, features=TextScores())
    assert result.score > plain_score + 0.1
    assert next(iter(result.record.importance)) == "text score 1"


@pytest.mark.parametrize("is_time_ordered", [False, True])
def test_text_scores_ignore_labels_of_the_same_and_of_later_inner_folds(is_time_ordered):
    reviews, y = make_reviews(200)
    matrix = create_ngram_vectorizer().fit_transform(reviews.to_frame("review"))
    inner_fold_ids = np.arange(200) // 20
    is_flipped = inner_fold_ids == 5
    before, after = (
        TextScores()
        .fit_transform(
            FoldData(
                matrix,
                TrainingTarget(
                    labels,
                    None,
                    Logistic(),
                    inner_fold_ids=inner_fold_ids,
                    is_time_ordered=is_time_ordered,
                ),
            )
        )[1]
        .values[:, 0]
        for labels in (y, y ^ is_flipped)
    )
    is_independent = (inner_fold_ids <= 5) if is_time_ordered else is_flipped
    np.testing.assert_array_equal(after[is_independent], before[is_independent])
    assert (after[inner_fold_ids > 5] != before[inner_fold_ids > 5]).any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ["review"]),
        ('text = ["colour"]\n', ["colour", "review"]),
        ('categorical = ["review"]\n', []),
    ],
)
def test_find_text_columns_follows_the_data_and_the_settings(settings, expected):
    assert find_text_columns(make_review_workspace(90, settings).competition) == expected


def test_text_without_spaces_is_detected_by_its_script():
    characters = np.random.default_rng(0).choice([*"地震火事雨です"], (40, 12))
    matrix = Vectorizer(VectorizerConfig(options=(TextNgrams(),))).fit_transform(
        pd.DataFrame({"review": ["".join(row) for row in characters]})
    )
    assert matrix.sparse.nnz > 0


def test_embeddings_train_predict_and_refuse_changed_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    embeddings = save_embedding_model(tmp_path / "model")
    workspace = make_review_workspace(150)
    assert workspace.train("logistic", features=embeddings).score > 0.95
    with monkeypatch.context() as patch:
        patch.delattr("onnxruntime.InferenceSession")
        assert workspace.train("splines", features=[embeddings, TextScores()]).score > 0.9
    test = pd.read_csv(workspace.path / "data" / "test.csv")
    expected = workspace.predictions("logistic").test[:3, 0]
    np.testing.assert_allclose(workspace.predict(test[:3], "logistic").y, expected, atol=1e-6)
    with (tmp_path / "model" / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(OofkitError, match="have changed since training"):
        workspace.predict(test, "logistic")
    assert not workspace.train("logistic", features=embeddings).cached


def test_embeddings_with_a_missing_model_file_name_the_model(tmp_path):
    with pytest.raises(OofkitError, match=r"Embedding 'review' with the model .* failed"):
        make_review_workspace(90).train("logistic", features=TextEmbeddings(str(tmp_path)))
