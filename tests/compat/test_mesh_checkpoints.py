"""Checkpoints that Mesh TensorFlow wrote, against the logits that it computed."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.manager import OPTIMIZER_FILE
from ipu_t5.checkpoints.weights import read_network, read_tensors
from ipu_t5.core.batch import Example
from ipu_t5.core.tensorflow import tf
from tests import tiny
from tests.compat.conftest import contents
from tests.models.reference import our_logits

BOTH = pytest.mark.parametrize("name", ["t5_1_0", "t5_1_1"])
SHARD = "model.ckpt-1000.data-00001-of-00002"


def expected(folder):
    data = np.load(folder / "expected.npz")
    examples = [Example(x[x > 0], y[y > 0]) for x, y in zip(data["inputs"], data["targets"])]
    return data, examples, data["logits"][data["targets"] > 0]


def rewrite(folder, change):
    """Saves the checkpoint again with other variables."""
    reader = tf.train.load_checkpoint(str(folder / "model.ckpt-1000"))
    variables = change({name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()})
    for path in folder.glob("model.ckpt-*"):
        path.unlink()
    prefix, tensors = str(folder / "model.ckpt-1000"), [tf.constant(value) for value in variables.values()]
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=list(variables), shape_and_slices=[""] * len(tensors), tensors=tensors
    )


def older_norm_names(variables):
    renamed = {name.replace("coder/rms_norm", "coder/final_layer_norm"): value for name, value in variables.items()}
    return {name.replace("rms_norm", "layer_norm"): value for name, value in renamed.items()}


@BOTH
@pytest.mark.parametrize("form", ["as written", "without gin", "older norm names"])
def test_logits_are_meshs(mesh, name, form):
    folder = mesh(name)
    if form == "without gin":
        (folder / "operative_config.gin").unlink()
    if form == "older norm names":
        rewrite(folder, older_norm_names)
    _, examples, logits = expected(folder)
    np.testing.assert_allclose(our_logits(locate_checkpoint(folder).network(None), examples), logits, atol=1e-5)


@BOTH
def test_export_converts_for_transformers(mesh, name, vocabulary, tmp_path):
    folder = mesh(name)
    exported = ipu_t5.Model(tmp_path / "new", folder / "model.ckpt-1000", vocabulary=vocabulary).export()
    data, _, logits = expected(folder)
    inputs, targets = (torch.tensor(data[key]).long() for key in ("inputs", "targets"))
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(exported)(inputs, inputs > 0, labels=targets)
    np.testing.assert_allclose(theirs.logits[targets > 0].detach(), logits, atol=1e-5)


@BOTH
def test_training_goes_on_in_meshs_folder_and_leaves_its_files_alone(mesh, name, words):
    folder = mesh(name)
    before = contents(folder)
    model = tiny.model(folder, None, None, save_checkpoints_steps=4, keep_checkpoint_max=1, learning_rate_schedule=0.05)
    history = model.train(words, 1006) + model.train(words, 1012)
    assert [record["step"] for record in history] == list(range(1001, 1013))
    assert history[-1]["loss"] < history[0]["loss"] - 1
    after = contents(folder)
    assert b"--gin_file ipu_t5_operative_config.gin" in after["ipu_t5_operative_config.gin"]
    assert before.items() <= after.items()
    assert [result["step"] for result in model.eval(words, "all")] == [1000, 1012]
    with pytest.raises(UserError, match="is a run or a checkpoint"):
        model.export(folder)


def test_a_prefix_as_model_dir_starts_a_run_and_hides_nothing(mesh, words):
    folder = mesh()
    assert tiny.model(folder / "model.ckpt-1000", None, None).train(words, 1001)[0]["step"] == 1001
    assert [result["step"] for result in tiny.model(folder, None, None).eval(words, "all")] == [1000]
    tiny.model(folder, None, None, keep_checkpoint_max=1).train(words, 1002)
    results = tiny.model(folder / "model.ckpt-1000.index", None, None).eval(words, "all")
    assert [result["step"] for result in results] == [1000, 1001]


def test_finetune_carries_the_step_and_init_checkpoint_lists_what_it_leaves(mesh, words, tmp_path, capsys):
    folder = mesh()
    assert [record["step"] for record in tiny.model(tmp_path / "a", None, None).finetune(words, 1, folder)] == [1001]
    deeper = dataclasses.replace(locate_checkpoint(folder).architecture(), num_layers=3)
    assert tiny.model(tmp_path / "b", None, deeper).train(words, 1, folder / "model.ckpt-1000.index")[0]["step"] == 1
    assert "left as model_spec has them: encoder.block.2.layer.0" in capsys.readouterr().err
    first = read_network(tmp_path / "b/model.ckpt-0").shared.weight
    assert torch.equal(first, locate_checkpoint(folder).tensors()["shared.weight"])


def test_adafactor_goes_on_with_meshs_slots(mesh, words, tmp_path):
    """Mesh's vr is a mean over the larger dimension, and of equals the first. The squares here are the weights'."""

    def with_slots(variables):
        slots = {}
        for name, value in variables.items():
            squares = np.asarray(value, np.float32) ** 2
            if squares.ndim == 2 and min(squares.shape) >= 16:
                larger = int(np.argmax(squares.shape))
                slots.update({f"{name}_slot_vr": squares.mean(larger), f"{name}_slot_vc": squares.mean(1 - larger)})
            elif squares.ndim:
                slots[f"{name}_slot_v"] = squares
        return {**variables, **slots}

    folder = mesh("t5_1_1")
    rewrite(folder, with_slots)
    optimizer = ipu_t5.Adafactor(min_dim_size_to_factor=16)
    tiny.model(tmp_path / "run", None, None, optimizer=optimizer).finetune(words, 1, folder)
    start, end = (read_tensors(tmp_path / f"run/model.ckpt-{step}" / OPTIMIZER_FILE) for step in (1000, 1001))
    for name, weight in locate_checkpoint(folder).tensors().items():
        factored = weight.dim() == 2 and min(weight.shape) >= 16
        squares = {"vr": (weight**2).mean(1), "vc": (weight**2).mean(0)} if factored else {"v": weight**2}
        for slot, value in squares.items():
            torch.testing.assert_close(start[f"{name}/{slot}"], value)
            assert (end[f"{name}/{slot}"] >= value * (1 - 1001**-0.8) * 0.9999).all()
        assert end[f"{name}/step"] == 1001


def edit_gin(old, new):
    def edit(folder):
        path = folder / "operative_config.gin"
        path.write_text(path.read_text().replace(old, new) if old else path.read_text() + new)

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:1000])


def without(part):
    return lambda folder: rewrite(folder, lambda old: {name: old[name] for name in old if part not in name})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
        (cut(SHARD), f"{SHARD} is cut short"),
        (cut("model.ckpt-1000.index"), "model.ckpt-1000.index is cut short"),
        (lambda folder: (folder / "model.ckpt-1000.index").unlink(), "model.ckpt-1000.index is missing"),
        (edit_gin("d_ff = 64", "d_ff = 96"), "operative_config.gin doesn't describe .* d_ff is 96 in gin and 64"),
        (edit_gin("'relu'", "['gelu', 'linear']"), "feed_forward_proj is 'gated-gelu' in gin and 'relu'"),
        (edit_gin("softmax_weights = True", "softmax_weights = False"), "tie_word_embeddings is False in gin"),
        (edit_gin("", "run.model_type = 'lm'"), "operative_config.gin: .* run.model_type = 'lm'"),
        (edit_gin("layers.SelfAttention", "layers.TalkingHeadsSelfAttention"), "gin: .*TalkingHeads"),
        (edit_gin("d_ff = 64", "d_ff = = 64"), r"operative_config.gin, line \d+, isn't valid gin"),
        (without("decoder/block_001/layer_001/EncDecAttention/k"), "index lacks decoder/block_001/layer_001/EncDec"),
        (without("encoder/"), "index has no matrix encoder/"),
        (lambda folder: rewrite(folder, lambda old: {**old, "moe/gate": np.ones(3)}), "moe/gate, which is no part"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(mesh, vocabulary, damage, message):
    folder = mesh()
    damage(folder)
    before = contents(folder)
    with pytest.raises(UserError, match=message):
        ipu_t5.Model(folder, vocabulary=vocabulary).predict(["red cat"])
    assert contents(folder) == before


def test_load_takes_a_mesh_folder(mesh, tmp_path):
    folder, pieces = mesh(), tiny.write_pieces(tmp_path / "spiece.model", tiny.WORDS[:4])
    before, options = contents(folder), {"max_length": 4, "return_scores": True}
    expected = ipu_t5.Model(folder, vocabulary=pieces).predict(["red cat"], **options)
    assert ipu_t5.load(folder, vocabulary=pieces).predict(["red cat"], **options) == expected
    assert contents(folder) == before
