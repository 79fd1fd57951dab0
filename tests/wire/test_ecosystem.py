"""The values of the packages that users train with arrive with no set-up. Only the source builds each one."""

import importlib.util
import logging
import warnings

import numpy as np
import pytest
import torch

import compmodel as cm

TOKENS = torch.tensor([[1, 2, 3]])
FEATURES, LABELS = np.random.default_rng(0).random((30, 3)), np.arange(30) % 2


def dataset():
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "ids": [[1], [2, 3], []]})
    return datasets.DatasetDict(train=rows.shuffle(seed=0).select([0, 2]))


def table():
    import pyarrow as pa

    columns = {"n": [1, None], "nested": [{"a": [1]}, None], "kind": pa.array(["a", "b"]).dictionary_encode()}
    return pa.table({**columns, "at": pa.array([1, 2], pa.timestamp("s", "UTC"))})


def llama():
    import transformers

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def warmup():
    import transformers

    return transformers.get_cosine_schedule_with_warmup(optimizer(), 2, 9)


def metrics():
    import torchmetrics

    made = torchmetrics.MetricCollection([torchmetrics.Accuracy("multiclass", num_classes=3)])
    made.update(torch.tensor([1, 2]), torch.tensor([1, 1]))
    return made


def tensor_dict():
    from tensordict import TensorDict

    return TensorDict({"a": torch.ones(2, 3), "inner": {"b": torch.arange(2)}}, batch_size=[2])


def estimators():
    from sklearn import ensemble, feature_selection, neighbors, pipeline, preprocessing

    steps = preprocessing.FunctionTransformer(np.log1p), feature_selection.SelectKBest(k=2)
    models = ensemble.RandomForestClassifier(2), neighbors.KNeighborsClassifier()
    return [pipeline.make_pipeline(*steps, model).fit(FEATURES, LABELS) for model in models]


def sparse_matrix():
    import scipy.sparse

    return scipy.sparse.csr_array(np.eye(3))


def image():
    from PIL import Image

    return Image.new("RGB", (3, 2), "red").convert("P")


def optimizer():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    made = torch.optim.AdamW([weight])
    made.step()
    return made


def next_rate(scheduler):
    scheduler.step()
    return scheduler.get_last_lr()


def jagged():
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)], layout=torch.jagged)


# The package, how to build the value, and a use of it whose result must be the same on both ranks.
CASES = {
    "dataset": ("datasets", dataset, lambda rows: rows["train"].to_dict()),
    "table": ("pyarrow", table, lambda got: (str(got.schema), got.to_pydict())),
    "llama": ("transformers", llama, lambda model: model(TOKENS).logits.tolist()),
    "tokenizer": ("transformers", tokenizer, lambda got: got("b a z").input_ids),
    "warmup": ("transformers", warmup, next_rate),
    "metrics": ("torchmetrics", metrics, lambda got: got["MulticlassAccuracy"].tp.tolist()),
    "tensordict": ("tensordict", tensor_dict, lambda got: (got.batch_size, got[1]["inner", "b"].item())),
    "estimators": ("sklearn", estimators, lambda got: [model.predict_proba(FEATURES).tolist() for model in got]),
    "sparse": ("scipy", sparse_matrix, lambda got: (got.format, got.toarray().tolist())),
    "image": ("PIL", image, lambda got: (got.mode, got.convert("RGB").tobytes())),
    "optimizer": ("torch", optimizer, lambda got: got.state[got.param_groups[0]["params"][0]]["exp_avg"].tolist()),
    "scheduler": ("torch", lambda: torch.optim.lr_scheduler.CyclicLR(optimizer(), 0.1, 0.2), next_rate),
    "scaler": ("torch", lambda: torch.amp.GradScaler("cpu", 8.0), lambda got: got.get_scale()),
    "jagged": ("torch", jagged, lambda got: [row.tolist() for row in got.unbind()]),
    "logger": ("torch", lambda: logging.getLogger("a.b"), lambda got: got is logging.getLogger("a.b") and got.name),
}


@pytest.mark.parametrize("name", CASES)
def test_it_arrives_and_works(pair, name):
    if not importlib.util.find_spec(CASES[name][0]):  # Importing it here too would only take time.
        pytest.skip(f"needs {CASES[name][0]}")

    def check():
        warnings.simplefilter("ignore")
        _, build, use = CASES[name]
        got = cm.broadcast(None if cm.get_rank() else build())
        cm.assert_same(got)
        return str(type(got)), use(got)

    source, receiver = pair.run(check)
    assert receiver == source
