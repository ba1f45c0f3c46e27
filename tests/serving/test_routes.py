"""Each route, through OpenAI's and Cohere's own clients, against the model's methods."""

import json
import math
from typing import Literal

import cohere
import httpx
import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import tiny
from tests.serving.conftest import TEXTS, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client, of completions.
LONG = {"extra_body": {"min_length": 12}, "max_tokens": 20}


def chat(served, text, **options):
    return served.openai.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


def complete(served, prompt, **options):
    return served.openai.completions.create(model="any", prompt=prompt, **options)


def texts_of(reply):
    return [choice.text for choice in reply.choices]


def joined(chunks):
    """Each choice's text and finish reason, from a stream."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        texts[choice.index] = texts.get(choice.index, "") + choice.text
        if choice.finish_reason:
            reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in range(len(texts))]


def test_completions_are_what_predict_gives_with_their_token_counts(served):
    texts = [*TEXTS, ""]
    expected, vocabulary = served.model.predict(texts), served.model.runner.vocabulary
    reply = complete(served, texts)
    openai.types.Completion.model_validate(reply.to_dict())
    assert len(set(expected)) > 3 and texts_of(reply) == expected
    assert [(each.index, each.finish_reason) for each in reply.choices] == [(i, "stop") for i in range(len(texts))]
    assert reply.usage.prompt_tokens == sum(len(text.split()) + 1 for text in texts)
    assert reply.usage.completion_tokens == sum(vocabulary.lengths(expected[:-1]))
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert [model.id for model in served.openai.models.list()] == [served.openai.models.retrieve("a/b").id] == ["tiny"]


def test_max_tokens_cuts_and_says_so(served):
    (choice,) = (reply := complete(served, TEXTS[0], max_tokens=1)).choices
    assert choice.text == served.model.predict(TEXTS[0], max_length=1)
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 1)


def test_a_chat_streams_in_pieces_and_ends_with_its_usage(served):
    whole = chat(served, TEXTS[0], **LONG)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert whole.choices[0].message.content == served.model.predict(TEXTS[0], min_length=12, max_length=20)
    messages = [{"role": "user", "content": [{"type": "text", "text": TEXTS[0]}]}]
    with served.openai.chat.completions.stream(
        model="any", messages=messages, stream_options={"include_usage": True}, **LONG
    ) as stream:
        chunks = [each.chunk for each in stream if each.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert len(chunks) > 3 and chunks[-1].choices == [] and chunks[-1].usage == whole.usage
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == whole.choices[0].message.content


def test_a_plain_model_gets_instructions_joined_to_the_question(served):
    messages = [{"role": "system", "content": "red green"}, {"role": "user", "content": "cat"}]
    reply = served.openai.chat.completions.create(model="any", messages=messages, max_completion_tokens=9)
    assert reply.choices[0].message.content == served.model.predict("red green cat", max_length=9)
    with pytest.raises(openai.UnprocessableEntityError, match="no earlier answers"):
        served.openai.chat.completions.create(model="any", messages=[{"role": "assistant", "content": "x"}, *messages])


def test_a_seed_repeats_samples_and_none_varies_them(served):
    options = {"temperature": 1.5, "n": 3, "max_tokens": 12}
    expected = served.model.predict([TEXTS[0]] * 3 + [TEXTS[1]] * 3, temperature=1.5, seed=7, max_length=12)
    assert texts_of(complete(served, TEXTS[:2], seed=7, **options)) == expected
    assert [text for text, _ in joined(complete(served, TEXTS[:2], seed=7, stream=True, **options))] == expected
    assert texts_of(complete(served, TEXTS, **options)) != texts_of(complete(served, TEXTS, **options))


def test_n_samples_unless_the_request_or_the_model_chose_a_search(served):
    predict = served.model.predict
    assert texts_of(complete(served, TEXTS[0], n=3, seed=1)) == predict(TEXTS[:1] * 3, temperature=1.0, seed=1)
    assert texts_of(complete(served, TEXTS[0], n=2, temperature=0, top_p=0.5)) == predict(TEXTS[:1] * 2)
    assert texts_of(complete(served, TEXTS, top_p=1, extra_body={"keep_top_k": -1})) == predict(TEXTS)
    unbeamed = complete(served, TEXTS[0], n=3, seed=1, extra_body={"beam_size": 1})
    assert texts_of(unbeamed) == predict(TEXTS[:1] * 3, temperature=1.0, seed=1)
    beams = complete(served, TEXTS[:2], n=2, stream=True, extra_body={"beam_size": 3})
    assert [text for text, _ in joined(beams)] == [x for two in predict(TEXTS[:2], beam_size=3, n_best=2) for x in two]


@given(seed=st.integers(0, 99), start=st.integers(0, 30), length=st.integers(1, 12))
def test_an_output_ends_before_its_stop_whether_or_not_it_streams(served, seed, start, length):
    options = {"temperature": 2.0, "seed": seed, **LONG}
    whole = complete(served, TEXTS[0], **options)
    text = whole.choices[0].text
    stop = text[start : start + length] or text[-1]
    stopped = complete(served, TEXTS[0], stop=[stop, text[:5] + "!"], **options)
    assert [(stopped.choices[0].text, stopped.choices[0].finish_reason)] == [(text[: text.index(stop)], "stop")]
    assert joined(complete(served, TEXTS[0], stop=stop, stream=True, **options)) == [(text[: text.index(stop)], "stop")]
    assert 1 <= stopped.usage.completion_tokens <= whole.usage.completion_tokens


def test_a_streamed_character_is_never_split(served_bytes):
    options = {"extra_body": {"choices": ["żółć 🐈"]}, "stream": True}
    pieces = [chunk.choices[0].text for chunk in complete(served_bytes, "x", **options)]
    assert "".join(pieces) == "żółć 🐈" and len(pieces) > 4


def test_the_clients_parse_gives_a_pydantic_object(served_bytes):
    class Ticket(pydantic.BaseModel):
        topic: Literal["billing", "login"]
        urgent: bool

    messages = [{"role": "user", "content": "My card was charged twice."}]
    reply = served_bytes.openai.chat.completions.parse(model="any", messages=messages, response_format=Ticket)
    expected = served_bytes.model.predict("My card was charged twice.", json_schema=Ticket)
    assert reply.choices[0].message.parsed == Ticket.model_validate_json(expected)


def test_a_models_own_schema_holds_unless_the_request_has_a_constraint(tmp_path):
    schema = {"type": "object", "properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}
    model = ipu_t5.Model(tmp_path / "run", tiny.BYTES, vocabulary=ByteVocabulary())
    with serving(ipu_t5.load(model.export(tmp_path / "export", json_schema=schema), device="cpu")) as served:
        ((text, _),) = joined(complete(served, "x", stream=True))
        assert text == served.model.predict("x") and set(json.loads(text)) == {"urgent"}
        assert texts_of(complete(served, "x", extra_body={"choices": ["no"]})) == ["no"]


def test_embeddings_in_either_encoding_are_embeds(served):
    expected = served.model.embed(TEXTS * 20)
    for options in ({}, {"encoding_format": "float", "dimensions": tiny.SIZES["d_model"]}):
        reply = served.openai.embeddings.create(model="any", input=TEXTS * 20, **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    assert reply.usage.prompt_tokens == 20 * sum(len(text.split()) + 1 for text in TEXTS)


def test_both_of_coheres_clients_get_ranks_order(served):
    words = {"additional_body_parameters": {"words": ["cat", "dog"]}}
    scores = served.model.rank("red", TEXTS, words=["cat", "dog"])
    order = np.argsort(scores)[::-1][:5]
    with httpx.Client(trust_env=False) as http:
        for kind in (cohere.Client, cohere.ClientV2):
            client = kind("none", base_url=served.url, httpx_client=http)
            found = client.rerank(model="any", query="red", documents=TEXTS, top_n=5, request_options=words).results
            assert [each.index for each in found] == order.tolist()
            assert [math.log(each.relevance_score) for each in found] == pytest.approx([scores[i] for i in order])
    body = {"query": "red", "documents": [{"text": text} for text in TEXTS], "words": ["cat", "dog"]}
    assert served.http.post("/rerank", json=body).json()["results"][0]["document"] == {"text": TEXTS[order[0]]}


def test_a_templated_classifier_takes_rows_and_reports_what_it_cuts(classifier):
    rows = [{"query": text, "document": "red"} for text in TEXTS]
    with serving(ipu_t5.load(classifier, device="cpu")) as served:
        found = served.http.post("/classify", json={"input": rows}).json()["data"]
        assert [each["probabilities"] for each in found] == list(map(pytest.approx, served.model.classify(rows)))
        assert [each["label"] for each in found] == [next(iter(each)) for each in served.model.classify(rows)]
        long = {"query": "cat " * 30, "document": "red"}
        reply = served.complete(long).json()
        assert reply["choices"][0]["text"] == served.model.predict(long)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["truncated_tokens"]) == (24, 10)
        assert "here {query} there {document}" in served.complete("cat").json()["error"]["message"]
        assert served.complete("cat", inputs="{0}").json()["choices"][0]["text"] == served.model.predict(
            "cat", inputs=None
        )
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "here a there b"}]
        with pytest.raises(openai.UnprocessableEntityError, match="Send one message"):
            served.openai.chat.completions.create(model="any", messages=messages)


def test_an_attribute_model_rewrites_toward_the_attribute(rewriter):
    texts = [f"red {text}" for text in TEXTS[:4]]
    with serving(ipu_t5.load(rewriter, device="cpu")) as served:
        expected = served.model.predict(texts, attribute="green", strength=3.0)
        toward = {"extra_body": {"attribute": "green", "strength": 3}}
        assert texts_of(complete(served, texts, **toward)) == expected != texts
        (cut,) = complete(served, texts[0], max_tokens=1, **toward).choices
        assert cut.finish_reason == "length" and expected[0].startswith(cut.text)
        copy = {"extra_body": {"attribute": "green", "strength": 0}}  # The vocabulary loses both of these characters.
        assert texts_of(complete(served, "red ☃ cat\ndog", stop="\n", **copy)) == ["red ☃ cat"]
        assert texts_of(complete(served, "red ☃ cat dog cat", max_tokens=4, **copy)) == ["red ☃ cat"]
        assert "'red', 'green'" in served.complete(texts).json()["error"]["message"]


def test_a_one_pass_rewrite_is_streamed(one_pass_rewriter):
    text, toward = f"red {TEXTS[0]}", {"extra_body": {"attribute": "green", "min_length": 4}}
    with serving(ipu_t5.load(one_pass_rewriter, device="cpu")) as served:
        expected = served.model.predict(text, **toward["extra_body"])
        assert texts_of(complete(served, text, **toward)) == [expected]
        chunks = list(complete(served, text, stream=True, **toward))
        assert joined(chunks) == [(expected, "stop")] and len(chunks) > 1
        assert "'red', 'green'" in served.complete(text, stream=True).json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"frequency_penalty": 0.5}, "doesn't support the parameter frequency_penalty"),
        ({"logprobs": 0}, "doesn't support the parameter logprobs"),
        ({"echo": True}, "doesn't support the parameter echo"),
        ({"top_k": 5}, "Did you mean keep_top_k?"),
        ({"logits_processors": ["os.system"]}, "doesn't support"),
        ({"attribute": "green"}, "wasn't trained to rewrite"),
        ({"prompt": [1, 2, 3]}, "Token ids aren't taken"),
        ({"prompt": None}, "lacks prompt"),
        ({"max_tokens": "5"}, "max_tokens isn't valid"),
        ({"alpha": 1}, "Only beam search uses alpha"),
        ({"prompt": ["cat", " "], "choices": ["dog"]}, "A blank prompt"),
        ({"stop": ""}, "1 to 256 characters"),
        ({"min_length": 9, "max_tokens": 3}, "raise max_tokens"),
        ({"temperature": 1, "beam_size": 2}, "Beam search doesn't sample"),
        ({"response_format": {"type": "json_object"}}, "can't write"),
    ],
)
def test_what_it_cant_do_is_refused_even_in_a_stream(served, body, words):
    reply = served.http.post("/v1/completions", json={"prompt": "cat", "stream": True, **body})
    assert reply.status_code == 422 and words in reply.json()["error"]["message"]


def test_values_that_ask_for_nothing_are_taken(served):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logprobs": None, "echo": False, "best_of": 1}
    reply = complete(served, TEXTS[0], logit_bias={}, user="someone", stop=None, **neutral)
    assert texts_of(reply) == served.model.predict(TEXTS[:1])
