"""`echo` with `logprobs`, and the clients that send token ids."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from loopback import TEXT, serving
from tiny_model import END, TinyModel

from llamacore import Model

SCORING = {"echo": True, "logprobs": 2, "temperature": 0}

# As `lm_eval --model local-completions` does, but without indexing its thousands of own tasks.
EVALUATE = """
import json, sys
import lm_eval, lm_eval.tasks
results = lm_eval.simple_evaluate(
    model="local-completions", model_args=sys.argv[1], tasks=["local"], batch_size=3, bootstrap_iters=0,
    task_manager=lm_eval.tasks.TaskManager(include_path=".", include_defaults=False), torch_random_seed=None,
)
scores = [[each[0] for each in sample["filtered_resps"]] for sample in results["samples"]["local"]]
json.dump({"scores": scores, "accuracy": results["results"]["local"]["acc,none"]}, open("out.json", "w"))
"""


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as peer:
        yield peer


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_a_batch_of_prompts_gets_numpy_s_log_probabilities(server, max_tokens):
    prompts = [[97, 98, 99, 100], [120], list(range(40, 110))]
    body = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True} | SCORING
    choices = server.ask(TEXT, body).json["choices"]
    *events, done = server.ask(TEXT, body | {"stream": True}).events
    assert done == "[DONE]"
    for index, (prompt, choice) in enumerate(zip(prompts, choices, strict=True)):
        found, logits = choice["logprobs"], TinyModel().logits(prompt)
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        assert {len(values) for values in found.values()} == {len(prompt) + max_tokens}
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        assert (
            "".join(found["tokens"][: len(prompt)]) == choice["text"][: len(prompt)] == bytes(prompt).decode()
        )
        assert found["text_offset"][: len(prompt)] == list(range(len(prompt)))
        actual = expected[np.arange(len(prompt) - 1), prompt[1:]]
        assert found["token_logprobs"][1 : len(prompt)] == pytest.approx(actual, abs=2e-3)  # a float16 cache
        best = [max(each.values()) for each in found["top_logprobs"][1 : len(prompt) + 1]]
        assert best == pytest.approx(expected.max(1)[: len(best)], abs=2e-3)
        parts = [event["choices"][0] for event in events if event["choices"][0]["index"] == index]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert {name: [each for part in parts for each in part["logprobs"][name]] for name in found} == found


def test_the_token_that_ends_the_text_has_an_entry(server):
    body = {"prompt": "ab", "max_tokens": 1, "logit_bias": {END: 99}} | SCORING
    [choice] = server.ask(TEXT, body).json["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "b", "<|im_end|>"])
    last = server.ask(TEXT, body | {"stream": True}).events[-2]["choices"][0]
    assert (last["logprobs"]["tokens"], last["finish_reason"]) == (["<|im_end|>"], "stop")


def test_offsets_count_the_characters_of_the_echoed_text(server):
    def offsets(prompt):
        [choice] = server.ask(TEXT, {"prompt": prompt, "max_tokens": 0} | SCORING).json["choices"]
        return choice["text"], choice["logprobs"]["text_offset"]

    assert offsets("aé<|im_end|>b") == ("aé<|im_end|>b", [0, 1, 1, 2, 12])
    assert offsets([97, END, 98]) == ("ab", [0, 1, 1])


@pytest.mark.clients
def test_lm_eval_scores_a_task_as_the_library_does(family, tmp_path):
    """This model always wants to end its text, and so generates no token after a prompt."""
    small = family("qwen3")
    rows = [
        {"question": "The sky is", "choices": ["blue", "very green", "a cat"], "answer": 0},
        {"question": "Two and two make", "choices": ["five", "four"], "answer": 1},
    ]
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    offline = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1")
    env = os.environ | offline | {"HF_HOME": str(tmp_path / "home")}
    with (
        Model(small.path) as model,
        serving(model, defaults={"logit_bias": {model.tokenizer.eos: 99}}) as peer,
    ):
        arguments = f"model=any,base_url={peer.url}{TEXT},tokenizer={small.folder}"
        subprocess.run([sys.executable, "-c", EVALUATE, arguments], cwd=tmp_path, env=env, check=True)
        expected = [
            model.score(
                model.tokenizer.encode(row["question"], add_special=False),
                [model.tokenizer.encode(f" {each}", add_special=False) for each in row["choices"]],
            )
            for row in rows
        ]
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["scores"] == [pytest.approx(scores, rel=1e-6) for scores in expected]  # float32 sums
    assert found["accuracy"] == np.mean(
        [each.argmax() == row["answer"] for each, row in zip(expected, rows, strict=True)]
    )


def test_langchain_is_told_how_to_send_text(family, monkeypatch):
    langchain_openai, tiktoken = pytest.importorskip("langchain_openai"), pytest.importorskip("tiktoken")
    ranks = {bytes([byte]): byte for byte in range(256)}  # in place of OpenAI's, which it would download
    encoding = tiktoken.Encoding("bytes", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda name: encoding)
    with Model(family("bert-sentence").path) as model, serving(model) as peer:
        settings = {"base_url": f"{peer.url}/v1", "api_key": "none"}
        with pytest.raises(Exception, match="pass check_embedding_ctx_length=False"):
            langchain_openai.OpenAIEmbeddings(**settings).embed_documents(["a b", "c"])
        embeddings = langchain_openai.OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
        assert np.array_equal(np.float32(embeddings.embed_documents(["a b", "c"])), model.embed(["a b", "c"]))
