"""`ipu_t5_mesh_transformer`, on command lines of the kinds in the T5 library's README."""

import shlex

import pytest

from ipu_t5.checkpoints.weights import read_network
from ipu_t5.compat.command import main
from tests import tiny
from tests.compat.conftest import contents, scalars

TPU = "--tpu=my-tpu --gcp_project=mine --tpu_zone=here --gin_param=\"utils.tpu_mesh_shape.tpu_topology = 'v3-8'\""
SHORT = ["run.sequence_length = {'inputs': 16, 'targets': 8}", "tokens_per_batch = 32"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Returns what the command said."""
    monkeypatch.chdir(tmp_path)

    def run(line, *parameters, status=0):
        found = main([*shlex.split(f"{TPU} {line}"), *(f"--gin_param={each}" for each in parameters)])
        said = capsys.readouterr().err
        assert found == status, said
        return said

    return run


def test_train_resume_eval_decode_score_and_export(command, words, tmp_path):
    run, task = tmp_path / "run", f"MIXTURE_NAME = '{words}'"
    files = "--gin_file=dataset.gin --gin_file=models/bi_v1.gin --gin_file=learning_rate_schedules/constant_0_001.gin"
    sizes = ["d_model = 16", "d_ff = 16", "num_layers = 1", "num_heads = 2"]
    command(f"--model_dir=run {files}", task, *sizes, *SHORT, "run.train_steps = 2")
    saved = "--model_dir=run --gin_file=run/operative_config.gin"
    command(saved, "utils.run.train_steps = 3")
    assert scalars(run)["learning_rate", 3] == pytest.approx(0.001)
    assert read_network(run / "model.ckpt-3").architecture.d_ff == 16

    beams = "--gin_file=eval.gin --gin_file=beam_search.gin"
    short = "Bitransformer.decode.max_decode_length = 4"
    assert "eval/own_words/accuracy at step 3" in command(f"{saved} {beams}", "run.dataset_split = 'validation'", short)
    assert {path.name.split("_")[2] for path in run.glob("validation_eval/*_predictions")} == {"0", "2", "3"}

    (tmp_path / "in.txt").write_text("red cat\nblue dog\n")
    names = ["input_filename = 'in.txt'", "output_filename = 'out.txt'", "infer_checkpoint_step = 'all'"]
    command(f"{saved} --gin_file=infer.gin --gin_file=sample_decode.gin", *names)
    assert sorted(path.name for path in tmp_path.glob("out.txt*")) == ["out.txt-2", "out.txt-3"]
    names = ["inputs_filename = 'in.txt'", "targets_filename = 'in.txt'", "scores_filename = 'by_gin'"]
    command(f"{saved} --gin_file=score_from_file.gin", *names)
    api = "--model_dir=run --use_model_api"
    command(f"{api} --mode=score --input_file=in.txt --target_file=in.txt --output_file=by_flags")
    assert (tmp_path / "by_gin.scores").read_text() == (tmp_path / "by_flags.scores").read_text() != ""
    command(f"{api} --mode=export_predict --export_dir=exported --checkpoint_mode=specific --checkpoint_steps=2")
    assert read_network(tmp_path / "exported").shared.weight.equal(read_network(run / "model.ckpt-2").shared.weight)
    assert "--mode=export_predict" in (run / "commands/command.6").read_text()


def test_fine_tuning_a_mesh_model_with_its_own_gin_file(command, mesh, words, tmp_path):
    folder = mesh("t5_1_1")
    schedule = [
        "run.learning_rate_schedule = [@learning_rate_schedules.truncated_rsqrt, @linear_decay, @learning_rate_schedules.constant]",  # noqa: E501
        "truncated_rsqrt.warmup_steps = 400.0",
        "linear_decay.steps_or_fraction = 4",
        "learning_rate_schedules.constant.value = 2.0",
    ]
    start = [f"init_checkpoint = '{folder}/model.ckpt-1000'", f"MIXTURE_NAME = '{words}'", "run.train_steps = 1002"]
    command(
        f"--model_dir=run --gin_file={folder}/operative_config.gin", *start, *schedule, *SHORT, "dropout_rate = 0.2"
    )
    assert scalars(tmp_path / "run")["learning_rate", 1001] == pytest.approx(2 / 1000**0.5 * (2 / 4))
    assert read_network(tmp_path / "run/model.ckpt-1002").architecture.dropout_rate == 0.2

    before, lengths = contents(folder), "--input_sequence_length=16 --target_sequence_length=8"
    finetune = f"--use_model_api --mode=finetune --train_steps=1 --mixture_or_task={words} {lengths}"
    command(f"--model_dir={folder} --pretrained_model_dir={folder} {finetune}")
    assert (folder / "model.ckpt-1001").is_dir() and before.items() <= contents(folder).items()


@pytest.mark.slow
def test_an_older_operative_config_names_the_checkpoint_and_a_tsv_files_vocabulary(command, mesh, words, tmp_path):
    folder = mesh()
    older = [
        f"tpu_estimator_model_fn.init_checkpoint = '{folder}/model.ckpt-1000'",
        f"get_vocabulary.mixture_or_task_name = '{words}'",
        "should_load_variable.filter_fn = None",
        "shift_targets.bos_id = 0",
        "run.vocabulary = @t5.data.sentencepiece_vocabulary.SentencePieceVocabulary()",
        "targets_length/random_spans_helper.inputs_length = 512",
        "MtfModel.extra_gin_bindings = None",
    ]
    with (folder / "operative_config.gin").open("a") as file:
        file.write("\n".join(["", *older]))
    (tmp_path / "pairs.tsv").write_text("red cat\tred\n")
    tsv = ["run.train_dataset_fn = @tsv_dataset_fn", "tsv_dataset_fn.filename = 'pairs.tsv'"]
    command(f"--model_dir=run --gin_file={folder}/operative_config.gin", "run.train_steps = 1001", *tsv, *SHORT)
    assert sorted(path.name for path in tmp_path.glob("run/model.ckpt-*")) == ["model.ckpt-1000", "model.ckpt-1001"]
    command(f"--model_dir={folder} --use_model_api --mode=export --export_dir=exported")
    line = f"--model_dir={folder} --gin_file=infer.gin"
    assert "never_end" in command(line, "Unitransformer.sample_autoregressive.never_end = True", status=2)


def test_a_tsv_file_and_a_run_that_ipu_t5_made(command, make_model, task, tmp_path):
    make_model("native").train(task, 1)
    (tmp_path / "pairs.tsv").write_text("".join(f'"{x}\t{y}\n' for x, y in tiny.pairs(8)), encoding="utf-8")
    tsv = ["run.train_dataset_fn = @t5.models.mesh_transformer.tsv_dataset_fn", "tsv_dataset_fn.filename = 'pairs.tsv'"]
    command("--model_dir=run", "init_checkpoint = 'native/model.ckpt-1'", "run.train_steps = 2", *tsv, *SHORT)
    assert (tmp_path / "run/model.ckpt-2").is_dir()
    saved = "--model_dir=native --gin_file=native/operative_config.gin"
    command(f"{saved} --gin_file=infer.gin", "input_filename = 'pairs.tsv'", "output_filename = 'out'")
    assert (tmp_path / "out-1").read_text(encoding="utf-8").count("\n") == 8
    assert "Train it on with ipu-t5" in command(saved, status=2)
    (tmp_path / "config.json").write_text("{}")
    said = command("--model_dir=native --use_model_api --mode=export --export_dir=.", status=2)
    assert "Use another --export_dir, or `ipu-t5 export --overwrite`." in said


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("utils.run.model_type = 'lm'", "doesn't support utils.run.model_type = 'lm'"),
        ("Unitransformer.ensemble = 4", "Unitransformer.ensemble = 4"),
        ("encoder/make_layer_stack.layers = [@SelfAttention, @moe.MoE1D]", "MoE1D"),
        ("MoE1D.num_experts = 8", "MoE1D.num_experts"),
        ("Unitransformer.token_dropout_rate = 0.1", "token_dropout_rate"),
        ("decoder/DenseReluDense.dropout_rate = 0.3", "one such setting"),
        ("run.optimizer = @optimize.SgdOptimizer", "only Adafactor"),
        ("run.learning_rate_schedule = @constant_learning_rate", "constant_learning_rate.learning_rate must be"),
        ("run.train_step = 5", "Did you mean 'run.train_steps'"),
        ("eval/run.train_steps = 5", "nothing runs in the scope"),
        ("run.mode = 'perplexity_eval'", "run.mode must be one of"),
        ("Model.batch_size = 4", "for the ipu-t5 command"),
        ("denoise.noise_mask_fn = @regular_noise_mask", "regular_noise_mask"),
        ("MIXTURE_NAME = glue", "put quotes around text"),
        ("run.train_steps = %steps", "%steps has no value"),
        ("include 'models/t5.1.1.smal.gin'", "Did you mean 'models/t5.1.1.small.gin'"),
        ("run.batch_size = ('tokens_per_batch', 100)", "whole number of rows"),
        ("run.dataset_split = 'dev'", "no split 'dev'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_written(command, words, tmp_path, binding, message):
    line = "--model_dir=run --gin_file=models/t5.1.1.tiny.gin"
    assert message in command(line, f"MIXTURE_NAME = '{words}'", "run.train_steps = 1", binding, status=2)
    assert not (tmp_path / "run").exists()


def test_settings_that_disagree_with_the_checkpoint_are_refused(command, mesh):
    line = f"--model_dir={mesh()} --gin_file=models/t5.1.0.small.gin --gin_file=eval.gin"
    assert "d_model is 512 in gin and 32 in the weights" in command(line, status=2)
    assert "Say which model" in command("--model_dir=run --gin_file=dataset.gin", status=2)
    assert "has no checkpoint" in command("--model_dir=run --use_model_api --mode=export_score", status=2)


@pytest.mark.slow
def test_a_task_file_that_imports_t5_works_in_a_new_process(run_python, mesh, pieces, tmp_path):
    (tmp_path / "pairs.tsv").write_text("red cat\tred\n")
    (tmp_path / "my_tasks.py").write_text(
        "import t5.data\nfrom t5.evaluation import metrics\nfrom t5.data import preprocessors\n"
        "t5.data.TaskRegistry.add('mine', t5.data.TextLineTask, split_to_filepattern={'validation': 'pairs.tsv'},"
        "text_preprocessor=preprocessors.parse_tsv, metric_fns=[metrics.accuracy],"
        f"output_features=t5.data.Feature(t5.data.SentencePieceVocabulary({str(pieces)!r})))"
    )
    flags = ["--use_model_api", "--mode=eval", "--mixture_or_task=mine", "--target_sequence_length=4"]
    finished = run_python("-m", "ipu_t5.compat.command", f"--model_dir={mesh()}", "--module_import=my_tasks", *flags)
    assert "eval/mine/accuracy at step 1000" in finished.stderr
