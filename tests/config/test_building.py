import json
import pickle

import fsspec
import numpy as np
import pytest
from omegaconf import OmegaConf

import agnoload as ag
from agnoload import ports
from agnoload.cli.main import main
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.sources.writers import write_indexed

RUN = """
sources:
  web: {path: web, weight: 9, eos: 0}
  others:
    weight: 1.5
    temperature: 2
    sources: {code: code, "no": {path: [./no]}}
plan: {planner: pack, max_tokens: 0.256K, row_length: 3_2, num_steps: 4e1, seed: 3}
changes:
  - skip: {at_step: 30, steps: 2}
  - remix: {at_step: 10, weights: {web: 1, others: 1, math: 2}, add: {math: math}}
  - rebudget: {at_step: 20, max_tokens: 1Ki, row_length: 64}
batches: {extra_keys: [source_ids], pad_value: -1}
"""
PLAIN = {"source": "web", "plan": {"planner": "bucket", "max_tokens": 128}}


def assert_same(got, wanted):
    assert got.plan == wanted.plan and got.fingerprint == wanted.fingerprint
    for step in (0, len(wanted) // 2, -1):
        np.testing.assert_equal(got[step], wanted[step])


@pytest.fixture
def run(stores):
    stores["web"] = ag.open_source("web", eos=0)
    lengths = {name: store.lengths for name, store in stores.items()}
    others = ag.mix({name: lengths[name] for name in ("code", "no")}, temperature=2)
    mixed = ag.mix({"web": lengths["web"], "others": others}, weights=[9, 1.5])
    plan = ag.pack(mixed, max_tokens=256, row_length=32, num_steps=40, seed=3)
    plan = plan.remix(at_step=10, weights=[1, 1, 2], add={"math": lengths["math"]})
    plan = plan.rebudget(at_step=20, max_tokens=1024, row_length=64).skip(at_step=30, steps=2)
    stores["others"] = {name: stores.pop(name) for name in ("code", "no")}
    return ag.Batches(stores, plan, extra_keys=["source_ids"], pad_value=-1)


def test_every_form_of_a_config_gives_the_batches_of_the_python_calls(run, saved):
    omega = OmegaConf.create(RUN + "\n")
    content = OmegaConf.to_container(omega)
    larger = OmegaConf.create({"seed": 3, "data": content})
    larger.data.plan.seed = "${seed}"
    fsspec.filesystem("memory").pipe("/configs/data.yaml", RUN.encode())
    forms = [
        saved(RUN.replace('"no"', "no")),
        str(saved(RUN.replace("\n", "\r\n"), "windows.yml", "utf-8-sig")),
        saved(RUN, "powershell.yaml", "utf-16"),
        saved(json.dumps(content, indent="\t"), "data.json", "utf-8-sig"),
        "memory://configs/data.yaml",
        *(content, omega, larger.data),
    ]
    for form in forms:
        assert_same(ag.from_config(form), run)
    assert content == OmegaConf.to_container(omega)
    assert_same(pickle.loads(pickle.dumps(ag.from_config(content))), run)


@pytest.mark.parametrize(
    ("planner", "options"),
    [
        (ag.bucket, {"max_tokens": {"tokens": 128}, "max_shapes": None, "shuffle": False}),
        (ag.chunk, {"max_tokens": 128, "row_length": 16, "overlap": 1}),
        (ag.fixed, {"batch_size": 8}),
        (ag.balance, {"row_length": 256, "row_multiple": 2}),
        (ports.tensor2tensor, {"batch_size": 128, "seed": 2}),
        (ports.bucket_by_sequence_length, {"bucket_boundaries": [9], "bucket_batch_sizes": [8, 4]}),
    ],
)
def test_any_planner(stores, saved, planner, options):
    web, plan = stores["web"], {"planner": planner.__name__, **options}
    padding = {"pad_to": {"tokens": 32}} if planner is ag.fixed else {}
    wanted = planner(len(web) if planner is ag.fixed else web.lengths, **options)
    config = saved(OmegaConf.to_yaml({"source": "web", "plan": plan, "batches": padding}))
    assert_same(ag.from_config(config), ag.Batches(web, wanted, **padding))


@pytest.mark.parametrize(
    ("written", "schedule"),
    [
        ("0:64 5:128", ag.Schedule({0: 64, 5: 128})),
        ("{0: 64, 5: {tokens: 128}}", ag.Schedule({0: 64, 5: 128})),
        ("{stages: {0: 64, 0.3K: 128}, unit: tokens}", ag.Schedule("0:64 300:128", unit="tokens")),
        (
            "{ramp: {start: 64, increment: 32, final: 128, over: 2e1}}",
            ag.Schedule.ramp(start=64, increment=32, final=128, over=20),
        ),
    ],
)
def test_schedules(stores, saved, written, schedule):
    batches = ag.from_config(saved(f"source: web\nplan:\n planner: bucket\n max_tokens: {written}"))
    assert batches.plan == ag.bucket(stores["web"].lengths, max_tokens=schedule)


def test_anchors_share_options_and_text_stays_text(stores, saved):
    text = """
    sources:
      2024: &shared {path: web, eos: 0, cache_key: 4M}
      on: {<<: *shared, path: code}
    mix:
    plan: {planner: bucket, max_tokens: 128, shuffle: no, seed: 010, row_multiple: }
    changes:
    """
    batches = ag.from_config(saved(text))
    lengths = {"2024": stores["web"].lengths, "on": stores["code"].lengths}
    mixed = ag.mix({name: each["tokens"] + 1 for name, each in lengths.items()})
    assert batches.plan == ag.bucket(mixed, max_tokens=128, shuffle=False)
    assert batches.plan.outline.seed == 10


def test_options_replace_those_of_the_config(stores):
    config = {**PLAIN, "plan": {**PLAIN["plan"], "num_epochs": 2, "row_multiple": 1}}
    batches = ag.from_config(config, row_multiple=2, num_steps=5, shard=(1, 2))
    plan = ag.bucket(stores["web"].lengths, max_tokens=128, row_multiple=2, num_steps=5)
    assert_same(batches, ag.Batches(stores["web"], plan, shard=(1, 2)))
    with pytest.raises(ValueError, match=r"'shards' is unknown. Did you mean 'shard'"):
        ag.from_config(config, shards=(1, 2))


def test_a_mapping_may_hold_functions_and_open_data(stores):
    def doubled(example):
        return {"tokens": np.tile(example["tokens"], 2)}

    batches = ag.from_config({**PLAIN, "source": {"data": stores["web"], "transform": doubled}})
    assert batches.plan == ag.bucket(2 * stores["web"].lengths["tokens"], max_tokens=128)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batches:", "batch:", r"data.yaml: the key 'batch' is unknown. Did you mean 'batches'"),
        ("weight: 9", "wieght: 9", r"at sources.web: the key 'wieght' .* mean 'weight'"),
        ("[./no]", "./no, splt: a", r"at sources.others.sources.no: .* mean 'split'"),
        ("row_length: 3_2", "rowlength: 32", r"at plan: .* mean 'row_length'"),
        ("planner: pack", "planner: packed", r"planner 'packed' is unknown. Did you mean 'pack'"),
        ("steps: 2", "step: 2", r"at changes\[0\].skip: .* mean 'steps'"),
        ("- skip", "- skipp", r"at changes\[0\]: .* mean 'skip'"),
        ("  - rebudget", "    rebudget", r"at changes\[1\]: write one of"),
        ("max_tokens: 0.256K, ", "", "at plan: max_tokens is missing"),
        ("0.256K", "lots", r"at plan.max_tokens: 'lots' is no number"),
        ("0.256K", "0.2565K", r"at plan: max_tokens=256.5 is a float"),
        ("0.256K", "1e999", "is no number"),
        ("weight: 9, ", "", "at sources.web: weight is missing"),
        ("{math: math}", "{web: math}", r"at changes\[1\].remix.add.web: a source is named 'web'"),
        ("seed: 3", "seed: 3, seed: 4", "'seed' is given twice, in line 8"),
        ("eos: 0", "transform: os.system", "at sources.web.transform: .* runs no code"),
        ("eos: 0", "eos: !!python/object/apply:os.mkdir [ran]", "cannot be read as YAML"),
        ("eos: 0}", "eos: 0", "cannot be read as YAML or JSON: .* in line 4"),
        ("batches:", "loop: &a [*a]\nbatches:", "cannot be read as YAML"),
        ("at_step: 30", "at_step: 50", r"at changes\[0\].skip: at_step=50 is out of range"),
        (RUN, "", "planner is missing"),
        ("  web: {", "\tweb: {", "in line 3, column 1. Indent with spaces"),
        ("eos: 0", "split: [:99%]", "Put a slice in quotes"),
        ("eos: 0", "split: \u201c[:99%]\u201d", "Replace the curly quotes"),
        ("eos: 0", "split: ':99%'", "give only a slice"),
        ("eos: 0", "split: '[:1.0]'", "is no slice"),
        ("batches:", "---\nbatches:", "divides it into 2 documents"),
        (RUN, "- web", "there is a list"),
    ],
)
def test_a_mistake_is_named_with_its_place(stores, saved, folder, old, new, message):
    assert old in RUN
    with pytest.raises(ValueError, match=message):
        ag.from_config(saved(RUN.replace(old, new)))
    assert not (folder / "ran").exists()


def test_a_file_from_a_web_page_or_an_old_editor(stores, saved, folder):
    plan = ag.from_config(saved(RUN)).plan
    path = folder / "pasted.yaml"
    path.write_text(RUN.replace("  ", "\xa0\xa0") + "---\n", "utf-16")
    assert ag.from_config(path).plan == plan
    path.write_text("# Caf\xe9" + RUN, "cp1252")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        ag.from_config(path)
    with pytest.raises(FileNotFoundError, match="Variables are not expanded"):
        ag.from_config({**PLAIN, "source": "${root}/web"})


@pytest.mark.parametrize("count", ["1_024", "1.024e3", "1.024K", "1Ki"])
def test_a_count_is_written_alike_everywhere(stores, count, capsys):
    plan = ag.from_config(PLAIN, max_tokens=count, num_steps=count).plan
    assert plan == ag.from_config(PLAIN, max_tokens=1024, num_steps=1024).plan
    assert ag.Schedule(f"0:{count} {count}:8") == ag.Schedule({0: 1024, 1024: 8})
    assert len(ag.open_source([{"tokens": [1]}] * 2000, split=f"[-{count}:]")) == 1024
    main(["plan", "web", "--max-tokens", count, "--num-steps", count, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["fingerprint"], report["steps"]) == (plan.fingerprint, 1024)


def test_keys_are_checked_before_anything_is_opened(stores):
    with pytest.raises(ValueError, match="Did you mean 'pad_value'"):
        ag.from_config({**PLAIN, "source": "absent", "batches": {"padvalue": 1}})
    with pytest.raises(FileNotFoundError, match="In the config, at source"):
        ag.from_config({**PLAIN, "source": "absent"})


def test_sources_in_a_bucket_open_side_by_side_and_are_sliced_there(server, bucket):  # noqa: F811
    documents = [np.array([*[n + 2] * (n + 1), 1], np.uint16) for n in range(10)]
    ag.write_store(bucket / "first", [{"tokens": each} for each in documents])
    write_indexed(bucket / "second", documents)

    def first_waits_for_second(method, key):
        is_asked = any("second" in target for target, _ in server.heard)
        return 503 if "first" in key and not is_asked else None

    server.fault = first_waits_for_second
    options = {"concatenate": True, "split_at": 1, "split": "[:30%]", "cache_limit": 0}
    sources = {name: {"path": f"s3://corpus/{name}", **options} for name in ("first", "second.idx")}
    plan = {"planner": "chunk", "max_tokens": 18, "row_length": 9, "shuffle": False}
    (batch,) = ag.from_config({"sources": sources, "plan": plan})
    assert batch["tokens"].tolist() == [[2, 1, 3, 3, 1, 4, 4, 4, 1]] * 2
    with pytest.raises(ValueError, match=r"sources\.first: .* no documents for pack"):
        ag.from_config({"sources": sources, "plan": plan | {"planner": "pack"}})
