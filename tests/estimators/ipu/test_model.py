"""The estimator behind `Model`, and the commands for SDK owners."""

import argparse
import contextlib
import shutil

import gin
import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.cli import ipu_check as commands
from ipu_t5.cli import main
from ipu_t5.cli.arguments import add_check_flags
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.selection import best_estimator
from tests import tiny
from tests.estimators.ipu import runs
from tests.estimators.ipu.runs import ADAMW, cpu, ipu, losses


def test_a_run_moves_between_the_ipu_and_the_cpu(poptorch, make_model, task, said):
    settings = {"optimizer": ADAMW, "dropout_rate": 0.0, "pack": True}
    ours, theirs = make_model(estimator=ipu(layers_per_ipu=[2, 2]), **settings), make_model("cpu", **settings)
    history = ours.train(task, 1) + ours.train(task, 3)  # The second call resumes from disk.
    assert losses(history) == pytest.approx(losses(theirs.train(task, 3)), rel=1e-5)
    assert "estimated memory" in said() and "fresh state" not in said()

    texts, back_on_the_cpu = ["red cat runs", "blue bird"], make_model(**settings)
    assert ours.predict(texts, max_length=3) == back_on_the_cpu.predict(texts, max_length=3)
    assert ours.score(texts, texts)[0] == pytest.approx(theirs.score(texts, texts)[0], rel=1e-4)
    assert ours.eval(task, max_length=2, max_examples=2) == theirs.eval(task, max_length=2, max_examples=2)

    assert losses(back_on_the_cpu.train(task, 4)) == pytest.approx(losses(theirs.train(task, 4)), rel=1e-4)
    assert "optimizer was AdamW on an IPU" in said()
    shutil.copytree(ours.model_dir, ours.model_dir.with_name("copy"))
    assert losses(ours.train(task, 5)) == pytest.approx(losses(make_model("copy", **settings).train(task, 5)), rel=1e-5)
    assert "is from AdamW on a CPU or GPU, and can't carry over" in said()


def test_the_record_repeats_the_estimator(poptorch, make_model, task):
    estimator = ipu(
        "float16", layers_per_ipu=[3, 1], matmul_proportion=[0.1, 0.2], parallelize_kwargs={"use_cache": True}
    )
    model = make_model(estimator=estimator, optimizer=ipu_t5.LAMB(betas=(0.8, 0.9)))
    model.train(task, 1)
    gin.clear_config()
    ipu_t5.parse_gin(model.model_dir / "operative_config.gin")
    assert (ipu_t5.Model().estimator, ipu_t5.Model().optimizer) == (estimator, model.optimizer)


def test_a_resumed_run_can_change_its_split(poptorch, make_model, task):
    model = make_model(estimator=ipu())
    model.train(task, 1)
    gin.clear_config()
    flags = [f"--model_dir={model.model_dir}", "--gin_param=IPUConfig.layers_per_ipu = [2, 2]"]
    assert main(["train", "--steps=2", *flags]) == 0
    assert poptorch.machine.compiled[-1].route == [0, 1, 0]


def test_gin_reads_an_ipu_config_file(tmp_path):
    ipu_t5.IPUConfig(layers_per_ipu=[5, 7]).save_pretrained(tmp_path)
    bindings = ["IPUEstimator.config = @ipu_config_from_pretrained()"]
    ipu_t5.parse_gin(bindings=[*bindings, f"ipu_config_from_pretrained.name_or_path = {str(tmp_path)!r}"])
    assert ipu_t5.IPUEstimator().config.layers_per_ipu == [5, 7]


def test_adamw_is_the_default_and_adafactor_is_refused(poptorch, make_model, task, said):
    assert make_model(estimator=ipu()).optimizer == ipu_t5.AdamW()
    assert "no Adafactor, so training uses AdamW" in said()
    model = make_model(estimator=ipu(), optimizer="adafactor")
    with pytest.raises(UserError, match=r"Adafactor isn't one\. Use optimizer='adamw'"):
        model.train(task, 1)
    assert not model.model_dir.exists()


def test_without_poptorch_an_ipu_is_an_error_and_never_the_default(no_poptorch, make_model, task):
    model = make_model(estimator=ipu())
    for use in (lambda: model.train(task, 1), lambda: model.predict(["red"])):
        with pytest.raises(UserError, match=r"needs poptorch.*target='rehearsal'"):
            use()
    assert not model.model_dir.exists()
    assert isinstance(best_estimator(), ipu_t5.TorchEstimator)


def test_hardware_is_used_when_present_and_missed_when_absent(poptorch, monkeypatch):
    assert isinstance(best_estimator(), ipu_t5.IPUEstimator)
    poptorch.machine.reset(2)
    with pytest.raises(UserError, match="no device of 4 IPUs"):
        runs.train(ipu(layers_per_ipu=[1] * 4), runs.network(), range(1))
    poptorch.machine.acquire("another process", 2)
    with pytest.raises(UserError, match="The IPUs are busy"):
        runs.train(ipu(), runs.network(), range(1))
    poptorch.machine.reset(0)
    assert isinstance(best_estimator(), ipu_t5.TorchEstimator)
    with pytest.raises(UserError, match="finds no IPU"):
        ipu().describe()
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert "a simulator" in ipu().describe()


def test_ipus_that_are_taken_between_turns_are_reported_as_busy(poptorch):
    estimator, model, examples = ipu(), runs.network(), [tiny.example(3, 2)]
    with contextlib.closing(estimator.trainer(runs.workload(model), ADAMW, 0, None)) as trainer:
        trainer.run(0, [runs.batch(0)], [0.01])
        predictor = estimator.predictor(model, runs.LENGTHS)
        predictor.score(examples)
        poptorch.machine.acquire("another process", poptorch.machine.ipus)
        for use in (lambda: predictor.score(examples), lambda: trainer.run(1, [runs.batch(1)], [0.01])):
            with pytest.raises(UserError, match="The IPUs are busy"):
                use()


@pytest.mark.parametrize("target", ["hardware", "offline"])
def test_a_cache_that_cannot_be_made_is_refused_before_compiling(poptorch, tmp_path, target):
    (tmp_path / "file").touch()
    estimator, model = ipu(target=target, executable_cache_dir=tmp_path / "file" / "cache"), runs.network()
    with pytest.raises(UserError, match="is a file"):
        estimator.compile_all(runs.workload(model), ADAMW, model, runs.LENGTHS, SearchConfig(max_length=2))
    assert not poptorch.machine.compiled


def test_more_rows_than_were_planned_are_refused(poptorch):
    with pytest.raises(UserError, match=r"A step has 6 rows.*holds 4"):
        runs.train(ipu(), runs.network(), range(1), batch_size=4)


def test_several_processes_are_refused(poptorch, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="poprun"):
        ipu().describe()


def test_compiling_ahead_takes_no_ipu_and_fills_the_cache(poptorch, tmp_path):
    model, options, example = runs.network(), SearchConfig(2, max_length=2), tiny.example(3, 2)
    arguments = (runs.workload(model), ADAMW, model, runs.LENGTHS, options)
    with pytest.raises(UserError, match="executable_cache_dir"):
        ipu().compile(*arguments)
    with pytest.raises(UserError, match="nothing to compile"):
        cpu().compile(*arguments)
    estimator = ipu(layers_per_ipu=[1, 1, 1, 1], executable_cache_dir=tmp_path)
    poptorch.machine.reset(0)
    estimator.compile(*arguments)

    poptorch.machine.reset(4)
    runs.train(estimator, model, range(1))
    estimator.predictor(model, runs.LENGTHS).score([example])
    estimator.predictor(model, runs.LENGTHS).generate([Prompt(example.inputs)], options)
    assert [executor.cache_hit for executor in poptorch.machine.compiled] == [True] * 4
    with pytest.raises(UserError, match="only compiles"):
        runs.train(ipu(target="offline"), model, range(1))


def check(lines, *flags):
    parser = argparse.ArgumentParser()
    add_check_flags(parser)
    for line in commands.run_check(parser.parse_args(flags)):
        lines.append(line)
    return lines


@pytest.mark.parametrize(
    ("flags", "findings"),
    [([], 8), (["--target=ipu_model", "--precision=float16", "--ipus=1"], 8), (["--target=offline"], 1)],
)
@pytest.mark.slow
@pytest.mark.host
def test_the_check_passes(poptorch, flags, findings):
    report = check([], *flags)
    assert "poptorch stand-in" in report[2]
    assert [line.split()[0] for line in report[4:]] == ["ok"] * findings


def test_a_rehearsed_check_claims_no_float16(no_poptorch, capsys):
    assert main(["ipu-check", "--target=rehearsal", "--precision=float16", "--gin_file=ipu/defaults.gin"]) == 0
    report = capsys.readouterr().out
    assert "This is not an IPU" in report and "float16" not in report


def test_the_check_reports_wrong_updates_and_errors(poptorch, monkeypatch):
    monkeypatch.setattr(poptorch.optim.AdamW, "direction", lambda self, weight, gradient, *_: gradient)
    monkeypatch.delattr(poptorch, "inferenceModel")
    report = []
    with pytest.raises(UserError, match="5 of the checks failed"):
        check(report, "--ipus=1")
    assert all(line.startswith("FAILED  update") for line in report[-3:-1]) and "Traceback" in report[-1]


def test_the_check_notices_a_device_that_does_not_clip(poptorch, monkeypatch):
    ignored = property(lambda self: None, lambda self, value: None)
    monkeypatch.setattr(poptorch.optim.AdamW, "max_grad_norm", ignored, raising=False)
    ((passed, finding),) = commands._check_clipping(ipu("float16"))
    assert not passed and "clipped gradient" in finding


def test_the_commands(poptorch, tmp_path, pieces, capsys):
    settings = ["--model_dir", str(tmp_path / "run"), "--sequence_length=8", "--gin_file=ipu/small_4.gin"]
    settings += ["--gin_file=models/random_tiny.gin", f"--gin_param=Model.vocabulary = {str(pieces)!r}"]
    settings += [
        "--gin_param=Architecture.vocab_size = 192",
        f"--gin_param=IPUConfig.executable_cache_dir = '{tmp_path}'",
    ]
    assert main(["plan", *settings]) == 0
    assert "estimated memory" in capsys.readouterr().out and not poptorch.machine.compiled
    assert main(["compile", *settings]) == 0
    assert [bool(executor.options.offline) for executor in poptorch.machine.compiled] == [True] * 4
    assert not (tmp_path / "run").exists()
