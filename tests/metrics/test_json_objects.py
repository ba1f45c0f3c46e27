import pytest

from ipu_t5 import UserError, metrics

TARGET = '{"a": 1, "b": {"c": ["x", "y"]}, "d": true}'


@pytest.mark.parametrize(
    ("prediction", "scores"),
    [
        ('{"d":true,"b":{"c":["x","y"]},"a":1.0}', (100, 100, 100)),
        ('{"a": 1, "b": {"c": ["y", "x"]}, "d": true}', (100, 0, 100)),
        ('{"a": true, "b": {"c": ["x", "y"]}, "d": 1}', (100, 0, 50)),
        ('{"a": 1, "c": ["x"]}', (100, 0, 100 / 3)),
        ("{}", (100, 0, 0)),
        (TARGET[:-1], (0, 0, 0)),
        ('{"a": NaN}', (0, 0, 0)),
    ],
)
def test_one_prediction(prediction, scores):
    names = ["json_validity", "json_exact_match", "json_f1"]
    found = [metric([TARGET], [prediction])[name] for name, metric in zip(names, metrics.as_metrics(names))]
    assert found == pytest.approx(scores)


def test_f1_pools_the_fields_and_takes_the_nearest_reference():
    targets, predictions = [['{"a": 2}', '{"a": 1}'], ['{"a": 1, "b": 2, "c": 3}']], ['{"a": 1}', "a: 1"]
    assert metrics.json_f1(targets, predictions) == {"json_f1": pytest.approx(100 * 2 / 5)}
    assert metrics.json_exact_match(targets, predictions) == {"json_exact_match": 50}


def test_a_target_that_is_not_json_is_refused():
    with pytest.raises(UserError, match="'billing' isn't JSON"):
        metrics.json_exact_match(["billing"], ["billing"])
