"""`MtfModel` and `HfPyTorchModel`, used as the T5 library's users use them."""

import functools
from pathlib import Path

import gin
import numpy as np
import pytest
import torch
import transformers

from ipu_t5 import UserError
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.weights import read_network
from ipu_t5.core import versions
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.estimators.pytorch.trainer import TorchTrainer
from tests import tiny
from tests.compat.conftest import add_words, contents, scalars

LENGTHS = {"inputs": 16, "targets": 8}


def add_trivia(t5, folder, vocabulary):
    files = {"train": folder / "train.tsv", "validation": folder / "validation.tsv"}
    for path, count in zip(files.values(), (40, 5)):
        path.write_text("".join(f"{question}\t{answer}\n" for question, answer in tiny.pairs(count)), encoding="utf-8")
    files = {split: str(path) for split, path in files.items()}
    parse = functools.partial(t5.data.preprocessors.parse_tsv, field_names=["question", "answer"])

    def questions(split, shuffle_files=False):
        return parse(tf.data.TextLineDataset(files[split]))

    @seqio.map_over_dataset
    def ask(row):
        return {"inputs": tf.strings.join(["here ", row["question"]]), "targets": row["answer"]}

    sources = {
        "nq": (seqio.FunctionDataSource(questions, list(files), {"train": 40, "validation": 5}), []),
        "trivia": (seqio.TextLineDataSource(files), [parse]),
    }
    for name, (source, first) in sources.items():
        seqio.TaskRegistry.remove(name)
        seqio.TaskRegistry.add(
            name,
            source=source,
            preprocessors=[*first, ask, seqio.preprocessors.tokenize_and_append_eos],
            postprocess_fn=t5.data.postprocessors.lower_text,
            metric_fns=[t5.evaluation.metrics.accuracy],
            output_features=dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary, add_eos=True)),
        )
    seqio.MixtureRegistry.remove("trivia_all")
    seqio.MixtureRegistry.add("trivia_all", list(sources), default_rate=1.0)


def follow_the_trivia_notebook(t5, folder, vocabulary, pretrained, first_step):
    add_trivia(t5, folder, vocabulary)
    run = folder / "models" / "small"
    tf.io.gfile.makedirs(str(run))
    model = t5.models.MtfModel(
        model_dir=str(run),
        tpu="my-tpu",
        tpu_topology="v2-8",
        model_parallelism=1,
        batch_size=2,
        sequence_length={"inputs": 32, "targets": 8},
        learning_rate_schedule=0.003,
        save_checkpoints_steps=2,
        keep_checkpoint_max=16,
        iterations_per_loop=100,
    )
    for _ in range(2):  # The second call adds nothing.
        model.finetune(mixture_or_task_name="trivia_all", pretrained_model_dir=pretrained, finetune_steps=4)
    model.batch_size = 2 * 4
    assert model.eval(mixture_or_task_name="trivia_all", checkpoint_steps="all") is None
    steps = [first_step, first_step + 2, first_step + 4]
    for task in ("nq", "trivia"):
        files = tf.io.gfile.glob(str(run / f"validation_eval/{task}_*_predictions"))
        assert sorted(int(name.split("_")[-2]) for name in files) == steps
        targets = (run / f"validation_eval/{task}_targets").read_text(encoding="utf-8").split("\n")
        assert targets == [answer.lower() for _, answer in tiny.pairs(5)]
    assert set(scalars(run / "validation_eval")) == {(f"eval/{t}/accuracy", s) for t in ("nq", "trivia") for s in steps}
    assert scalars(run)["learning_rate", steps[-1]] == pytest.approx(0.003)

    (run / "predict_inputs.txt").write_text("here red cat\n\n here blue dog \n")
    model.predict(input_file=str(run / "predict_inputs.txt"), output_file=str(run / "outputs.txt"), temperature=0)
    (outputs,) = tf.io.gfile.glob(str(run / "outputs.txt*"))
    lines = Path(outputs).read_text(encoding="utf-8").split("\n")
    assert outputs.endswith(f"outputs.txt-{steps[-1]}") and len(lines) == 4

    model.batch_size = 1
    exported = model.export(str(run / "export"), checkpoint_step=-1, beam_size=1, vocabulary=vocabulary)
    ids = torch.tensor([[*vocabulary.encode("here blue dog"), 1]])
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(exported).generate(ids)
    assert vocabulary.decode(theirs[0, 1:].tolist()).strip() == lines[2].strip()


@pytest.mark.slow
def test_the_trivia_notebook(t5, mesh, vocabulary, tmp_path):
    follow_the_trivia_notebook(t5, tmp_path, vocabulary, str(mesh()), 1000)


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_trivia_notebook_on_the_released_model(t5, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "WORDS", tiny.WORDS[:-1])  # T5's vocabulary can't write the last.
    released = "gs://t5-data/pretrained_models/small"
    follow_the_trivia_notebook(t5, tmp_path, t5.data.get_default_vocabulary(), released, 1_000_000)
    (tmp_path / "in").write_text("translate English to German: That is good.")
    t5.models.MtfModel(released, None).predict(tmp_path / "in", tmp_path / "out", temperature=0)
    assert (tmp_path / "out-1000000").read_text() == "Das ist gut.\n"


def test_steps_count_from_the_initial_checkpoint_and_the_filter_sees_meshs_names(t5, mesh, words, tmp_path):
    pretrained, run = mesh(), tmp_path / "run"
    settings = {"batch_size": ("tokens_per_batch", 32), "sequence_length": LENGTHS, "learning_rate_schedule": 0.1}
    model = t5.models.MtfModel(run, None, variable_filter=r"decoder/block_001/.*/wo/kernel", **settings)
    assert model.batch_size == 2
    model.train(words, 1000, init_checkpoint=f"{pretrained}/model.ckpt-1000")
    assert not list(run.glob("*"))
    model.train(words, 1001, init_checkpoint=f"{pretrained}/model.ckpt-1000")
    before, after = locate_checkpoint(pretrained).tensors(), read_network(run / "model.ckpt-1001").state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["decoder.block.1.layer.2.DenseReluDense.wo.weight"]
    with pytest.raises(ValueError, match="whole number of rows"):
        model.batch_size = ("tokens_per_batch", 33)


def test_gin_itself_supplies_the_architecture_and_extra_bindings_win(t5, words, tmp_path):
    gin.parse_config_file("models/t5.1.1.tiny.gin")
    gin.parse_config(["transformer_layers.SelfAttention.key_value_size = 4", "MtfModel.sequence_length = 16"])
    t5.models.MtfModel(tmp_path, None, extra_gin_bindings=["num_layers = 1"]).train(words, 2)
    found = read_network(tmp_path / "model.ckpt-2").architecture
    assert (found.d_model, found.d_kv, found.num_layers, found.vocab_size) == (32, 4, 1, 128)
    assert (found.feed_forward_proj, found.tie_word_embeddings, found.dropout_rate) == ("gated-gelu", False, 0)
    assert [scalars(tmp_path)["learning_rate", step] for step in (1, 2)] == pytest.approx([0.01, 0.01])


def test_a_runs_saved_settings_do_not_undo_later_bindings(t5, mesh, words, tmp_path):
    model = t5.models.MtfModel(tmp_path / "run", None, sequence_length=LENGTHS)
    gin.parse_config(["dropout_rate = 0.1", "Bitransformer.decode.max_decode_length = 6"])
    model.train(words, 1001, mesh("t5_1_1"))
    gin.parse_config("dropout_rate = 0.3")
    model.train(words, 1002)
    assert read_network(tmp_path / "run/model.ckpt-1002").architecture.dropout_rate == 0.3
    gin.parse_config("Bitransformer.decode.max_decode_length = 1")
    model.eval(words, -1)
    outputs = (tmp_path / "run/validation_eval/own_words_1002_outputs").read_text(encoding="utf-8").split("\n")
    assert max(len(line.split()) for line in outputs) == 1


def test_gin_itself_parses_a_file_that_mesh_wrote(t5, mesh, words, tmp_path):
    gin.parse_config_file(str(mesh("t5_1_1") / "operative_config.gin"))
    gin.bind_parameter("Bitransformer.decode.max_decode_length", 1)
    model = t5.models.MtfModel(tmp_path / "run", None, sequence_length=LENGTHS)
    model.train(words, 1)
    assert (
        locate_checkpoint(tmp_path / "t5_1_1").architecture()
        == read_network(tmp_path / "run/model.ckpt-1").architecture
    )
    model.eval(words, -1)
    outputs = (tmp_path / "run/validation_eval/own_words_1_outputs").read_text(encoding="utf-8").split("\n")
    assert max(len(line.split()) for line in outputs) == 1


def test_scores_are_meshs_and_can_feed_the_metrics(t5, mesh, vocabulary, tmp_path):
    folder = mesh("t5_1_1")
    before, data = contents(folder), np.load(folder / "expected.npz")
    inputs, targets = ([" ".join(map(str, row[row > 1])) for row in data[name]] for name in ("inputs", "targets"))

    class Numbers(seqio.PassThroughVocabulary):
        def encode(self, text):
            return list(map(int, text.split()))

    model = t5.models.MtfModel(folder, None)
    scores, _ = model.score(inputs, targets, scores_file=tmp_path / "s", vocabulary=Numbers(128, eos_id=1))
    picked = torch.tensor(data["logits"]).log_softmax(-1).gather(2, torch.tensor(data["targets"]).long()[..., None])
    np.testing.assert_allclose(scores, (picked[..., 0].numpy() * (data["targets"] > 0)).sum(1), atol=1e-4)
    assert len((tmp_path / "s.scores").read_text().split()) == len(scores)

    add_words("scored", vocabulary, tiny.pairs(3), lambda targets, predictions: {"total": sum(predictions)})
    model.eval("scored", -1, tmp_path / "eval", eval_with_score=True)
    total = sum(model.score(mixture_or_task_name="scored", mixture_or_task_split="validation")[0])
    assert scalars(tmp_path / "eval") == {("eval/scored/total", 1000): pytest.approx(total)}
    assert contents(folder) == before


def test_eval_cuts_nothing_unless_told_to(t5, mesh, words, capsys):
    model = t5.models.MtfModel(mesh(), None, sequence_length=3)
    model.eval(words, 990)
    assert "inputs" not in capsys.readouterr().err
    model.eval(words, -1, compute_sequence_length=False)
    assert "inputs" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"model_type": "lm"}, {"ensemble_inputs": 2}, {"predict_fn": print}])
def test_other_models_are_refused(t5, tmp_path, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        t5.models.MtfModel(tmp_path, None, **settings)


def test_the_pytorch_class_goes_on_from_its_own_files_as_torch_would(t5, tmp_path, vocabulary):
    sizes = {**tiny.SIZES, "vocab_size": 128}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    torch.manual_seed(2)
    theirs = transformers.T5ForConditionalGeneration(config)
    if versions.TORCH_LOADS_PICKLES_SAFELY:
        torch.save(theirs.state_dict(), tmp_path / "model-7.checkpoint")
        spec, first = config, 7
    else:
        theirs.save_pretrained(tmp_path / "start")
        spec, first = str(tmp_path / "start"), 0
    add_words("one", vocabulary, [("red cat runs", "red")] * 8)
    factories = {
        "optimizer": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5),
        "learning_rate_scheduler": functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=3),
    }
    model = t5.models.HfPyTorchModel(spec, tmp_path, torch.device("cpu"))
    model.train("one", steps=3, save_steps=100, sequence_length=LENGTHS, split="train", batch_size=2, **factories)

    inputs, labels = (torch.tensor([[*vocabulary.encode(text), 1]]) for text in ("red cat runs", "red"))
    optimizer = factories["optimizer"](theirs.parameters())
    scheduler = factories["learning_rate_scheduler"](optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        theirs(inputs, labels=labels).loss.backward()
        optimizer.step()
        scheduler.step()
    model = t5.models.HfPyTorchModel(spec, tmp_path, "cpu")
    assert model.step == first + 3 and (tmp_path / f"model-{first + 3}.checkpoint").exists()
    torch.testing.assert_close(model.model.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)

    model.predict(["red cat runs"], {"inputs": 16}, 1, output_file=tmp_path / "out", max_length=4)
    expected = vocabulary.decode(theirs.generate(inputs, max_length=4)[0, 1:].tolist())
    assert (tmp_path / "out").read_text(encoding="utf-8") == expected
    model.eval("one", LENGTHS, 1, checkpoint_steps="all", compute_sequence_length=True)
    assert len(list(tmp_path.glob("validation_eval/one_*_predictions"))) == 2
    with pytest.raises(UserError, match="has no checkpoint at step 5"):
        model.eval("one", LENGTHS, 1, checkpoint_steps=5)
    with pytest.raises(UserError, match="can't honour repetition_penalty"):
        model.predict(["red"], LENGTHS, 1, repetition_penalty=2.0)


def test_the_pytorch_class_keeps_what_a_script_does_to_its_model(t5, tmp_path, words):
    model = t5.models.HfPyTorchModel(transformers.T5Config(**{**tiny.SIZES, "vocab_size": 128}), tmp_path, "cpu")
    module = model.model
    module.shared.weight.data.mul_(0.5)
    module.shared.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    train = functools.partial(model.train, words, 1, 100, LENGTHS, "train", 2, lambda each: torch.optim.SGD(each, 0.1))
    train()
    saved, norm = read_network(tmp_path / "model.ckpt-1").state_dict(), "decoder.final_layer_norm.weight"
    assert saved["shared.weight"].equal(before["shared.weight"])
    assert module.state_dict()[norm].equal(saved[norm]) and not saved[norm].equal(before[norm])

    model.save_checkpoint(1)
    module.shared.weight.data.mul_(2)
    with pytest.raises(UserError, match="already has other weights at step 1"):
        model.save_checkpoint(1)
    with pytest.raises(UserError, match=r"save_checkpoint\(2\)"):
        train()
    model.save_checkpoint(2)
    model.load_latest_checkpoint()
    train()
    assert read_network(tmp_path / "model.ckpt-3").shared.weight.equal(2 * before["shared.weight"])
    assert model.to_tensor(np.int32([[1]])).dtype == torch.long


def test_the_pytorch_class_names_a_run_that_died_at_its_start(t5, tmp_path, words, monkeypatch, said):
    def model(folder):
        return t5.models.HfPyTorchModel(transformers.T5Config(**tiny.SIZES), tmp_path / folder, "cpu")

    monkeypatch.setattr(TorchTrainer, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model("dead").train(words, 1, 100, LENGTHS, "train", 2, lambda each: torch.optim.SGD(each, 0.1))
    with pytest.raises(UserError, match="only its starting weights"):
        model("new").finetune(words, 1, tmp_path / "dead")
    assert "untrained" not in said()
    assert model("dead").step == 0 and "as yet untrained" in said()


@pytest.mark.parametrize("options", [{"do_sample": "false"}, {"num_beams": 0}, {"max_length": "5"}, {"top_k": -2}])
def test_the_pytorch_class_blames_generates_own_argument(t5, tmp_path, options):
    model = t5.models.HfPyTorchModel(transformers.T5Config(**tiny.SIZES), tmp_path, "cpu")
    with pytest.raises(UserError, match=f"^{min(options)} must be"):
        model.predict(["red"], LENGTHS, 1, **options)
