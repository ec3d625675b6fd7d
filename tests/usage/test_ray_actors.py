"""On a Ray instance of the tests' own, on loopback."""

import importlib
import json
import os
import signal
import sys
import warnings

import numpy as np
import pytest
from manual import ROOT, run_python
from pictures import picture, question, write_image_model

import llamacore

OPTIONS = {"max_tokens": 8, "temperature": 1.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
        ray = pytest.importorskip("ray")
        pytest.importorskip("ray.data")
        # Even with the dashboard and statistics off, this process asks metadata services and calls home.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        yield ray
        ray.shutdown()


@pytest.fixture(scope="module")
def cluster(ray):
    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=200 << 20)
    ray.data.DataContext.get_current().enable_progress_bars = False


@pytest.fixture(scope="module")
def actors(ray):
    return importlib.import_module("llamacore.ray")


def batch(**columns):
    return {name: np.fromiter(values, object) for name, values in columns.items()}


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "llamacore.ray", raising=False)
    with pytest.raises(ImportError, match="`ray` extra"):
        importlib.import_module("llamacore.ray")


def test_a_rows_text_depends_on_its_seed_and_key_alone(actors, tiny_file, tiny):
    generate = actors.Generate(tiny_file)

    def replies(prompts, **options):
        return list(generate(batch(prompt=prompts, id=range(len(prompts))), **OPTIONS, **options)["reply"])

    a, b, again = replies(["a", "b", "a"])
    assert [again, *replies(["b"])] == [a, b]
    assert len({a, *replies(["a"], seed=1), *replies(["a", "a"], key="id")}) == 4
    row = generate(batch(prompt=["a"]), **OPTIONS)
    assert tiny.generate("a", seed=row["reply_seed"][0], **OPTIONS).text == a


def test_a_bad_row_does_not_lose_its_batch(actors, tiny_file, tiny):
    rows = batch(text=["a", None, "a" * 600, "b"])
    replies = actors.Generate(tiny_file)(rows, column="text", **OPTIONS)
    vectors = actors.Embed(tiny_file)(rows, pooling="mean")
    for errors in (replies["reply_error"], vectors["embedding_error"]):
        assert [error.partition(":")[0] for error in errors] == ["", "TypeError", "ContextOverflowError", ""]
    assert list(replies["reply_finish_reason"]) == ["length", "", "", "length"]
    assert np.array_equal(vectors["embedding"][[0, 3]], tiny.embed(["a", "b"], pooling="mean"))
    assert np.isnan(vectors["embedding"][1:3]).all()


def test_tools_and_logprobs_get_columns(actors, tiny_file):
    def wave() -> None:
        """Wave."""

    rows = batch(prompt=[[{"role": "user", "content": "a"}]])
    options = {"tools": [wave], "tool_choice": "required", "logprobs": 2, "max_tokens": 80}
    row = actors.Generate(tiny_file, context_size=2048)(rows, prompt_logprobs=1, **options)
    assert json.loads(row["reply_tool_calls"][0])[0]["name"] == "wave"
    assert len(json.loads(row["reply_logprobs"][0])[0]["alternatives"]) == 2
    assert len(json.loads(row["reply_prompt_logprobs"][0])[1]["alternatives"]) == 1


@pytest.mark.parametrize(
    ("actor", "options", "error", "words"),
    [
        ("Generate", {"temprature": 0}, TypeError, "unknown option"),
        ("Generate", {"top_p": 2}, ValueError, "top_p"),
        ("Generate", {"column": "question"}, ValueError, "no column 'question'"),
        ("Generate", {"output": "text", "max_tokens": 1}, ValueError, "already a column 'text'"),
        ("Embed", {"pooling": "max"}, ValueError, "pooling"),
    ],
)
def test_a_wrong_option_fails_the_job(actors, tiny_file, actor, options, error, words):
    with pytest.raises(error, match=words):
        getattr(actors, actor)(tiny_file)(batch(prompt=["a"], text=["a"]), **options)


def test_a_worker_takes_only_a_gpu_that_it_reserved(ray, cluster):
    """Ray believes that it has two GPUs. The drivers' lists are made up, and no model is opened."""

    @ray.remote(num_cpus=0)
    class Worker:
        def choice(self, names, **arguments):
            module = importlib.import_module("llamacore.ray")
            os.environ.pop("LLAMACORE_GPU", None)
            module.Model = lambda _, device="auto", **__: device
            module.devices = lambda: [
                llamacore.Device(f"opencl:{i}", name, "driver", True, 1) for i, name in enumerate(names)
            ]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                device = module.Embed("model", **arguments).model
            return device, sum(each.category is llamacore.DeviceWarning for each in caught)

        def gpu(self):
            return ray.get_gpu_ids()[0]

    def choice(worker, names, **arguments):
        return ray.get(worker.choice.remote(names, **arguments))

    without, *holders = (Worker.options(num_gpus=count).remote() for count in (0, 1, 1))
    assert choice(without, "AA") == ("cpu", 0)
    assert choice(without, "AA", gpu_layers=9) == ("cpu", 1)
    assert choice(without, "AA", device="opencl:1") == ("opencl:1", 0)
    for worker in holders:
        assert choice(worker, "A") == ("auto", 0)  # the driver hides the other
        assert choice(worker, "AA") == (f"opencl:{ray.get(worker.gpu.remote())}", 0)
        assert choice(worker, "AB") == ("cpu", 1)


def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(ray, cluster, actors, tiny_file, tmp_path):
    grave = tmp_path / "grave"

    class Mortal(actors.Generate):
        def __call__(self, rows, **options):
            result, count = super().__call__(rows, **options), len(rows["id"])
            if 40 in rows["id"] and not grave.exists():
                grave.write_text(json.dumps([os.getpid(), list(result["reply"]), rows["id"].tolist()]))
                os.kill(os.getpid(), signal.SIGKILL)
            return result | {
                "pid": np.full(count, os.getpid()),
                "threads": np.full(count, self.model.threads),
            }

    # Messages with different fields, and a null, as Arrow hands them over.
    prompts = [
        [{"role": "user", "content": f"row {i}"} | ({"name": "n"} if i % 3 else {})] for i in range(96)
    ]
    prompts[7] = None
    rows = ray.data.from_items(
        [{"id": i, "prompt": p} for i, p in enumerate(prompts)], override_num_blocks=24
    )
    results = rows.map_batches(
        Mortal,
        fn_constructor_args=[tiny_file],
        fn_kwargs=OPTIONS,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
        batch_size=4,
    ).take_all()
    results.sort(key=lambda row: row["id"])

    assert [row["id"] for row in results] == list(range(96))
    assert [row["id"] for row in results if row["reply_error"]] == [7]
    expected = actors.Generate(tiny_file)(batch(prompt=prompts), **OPTIONS)
    assert [row["reply"] for row in results] == list(expected["reply"])
    dead, lost_replies, lost_ids = json.loads(grave.read_text())
    assert [results[i]["reply"] for i in lost_ids] == lost_replies
    assert dead != results[40]["pid"]
    assert {row["threads"] for row in results} == {1}


def test_the_manuals_sample(cluster, smol, capsys):
    run_python(ROOT / "docs/ray.md")
    lines = capsys.readouterr().out
    assert "Paris" in lines
    assert lines.count("(384,)") == 3


def test_rows_may_have_images(actors, tmp_path):
    generate, cat, dog = actors.Generate(write_image_model(tmp_path)), picture(1), picture(2)
    prompts = [question(cat, "?"), question(dog, "?"), question(cat, dog, "?")]
    parts = generate(batch(prompt=prompts), **OPTIONS)
    for prompt, seed, reply in zip(prompts, parts["reply_seed"], parts["reply"], strict=True):
        assert generate.model.generate(prompt, seed=int(seed), **OPTIONS).text == reply
    assert len(set(parts["reply_seed"])) == 3

    rows = batch(prompt="????", image=[cat, dog, [cat, dog], b"damaged"])
    columns = generate(rows, image_column="image", **OPTIONS)
    assert list(columns["reply"][:3]) == list(parts["reply"])
    assert "damaged" in columns["reply_error"][3]
    stacked = batch(prompt="??") | {"image": np.stack([cat, dog])}  # as from ray.data.read_images
    assert list(generate(stacked, image_column="image", **OPTIONS)["reply"]) == list(parts["reply"][:2])
