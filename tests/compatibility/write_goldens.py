"""Writes the goldens that are missing from `golden/`. It never changes one that is there.

It runs only under a release, commit 3a911eb or 4c63ed1, with that tree ahead on the path:

    git worktree add ../release 3a911eb
    PYTHONPATH=../release python tests/compatibility/write_goldens.py

The script's own folder is on the path too, which is how it finds the cases.
"""

import gzip
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import cases
import numpy as np
import runs
import stored

import agnoload as ag


def source_hash():
    """A hash of the library that was imported, so that only the release can write goldens."""
    root = Path(ag.__file__).parent.parent
    files = sorted([*root.glob("agnoload/**/*.py"), *root.glob("adapters/**/*.py")])
    own = [file for file in files if not file.is_relative_to(root / "agnoload/adapters")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in own)).hexdigest()[:16]


def extend(file, names, write):
    """Add `write(name)` to `golden/FILE.json` for each of `names` that it lacks, one a line."""
    path = cases.GOLDEN / f"{file}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    new = {name: write(name) for name in names if name not in known}
    if new:
        lines = [
            f"{json.dumps(name)}:{json.dumps(value, separators=(',', ':'))}"
            for name, value in {**known, **new}.items()
        ]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{path.name}: {len(new)} written, {len(known)} left as they were")


def state_and_facts(plan):
    step = min(21, len(plan) - 1)
    return {"state": plan.state(step), **cases.facts_of(plan, step)}


def new_path(name):
    path = cases.GOLDEN / name
    if path.exists():
        sys.exit(f"{path} exists, and a golden is never overwritten. Give the case another name.")
    return path


def saved_plan(name):
    plan = cases.SAVED[name]()
    plan.save(new_path(f"{name}.plan"))
    return state_and_facts(plan)


def sampler(name):
    from agnoload.adapters.torch import TokenBatchSampler

    lengths, options, sizes = cases.SAMPLERS[name]
    state = None
    for size in sizes[:-1] or sizes:
        running = TokenBatchSampler(lengths, rank=0, world_size=size, **options)
        running.set_epoch(1) if state is None else running.load_state_dict(state)
        batches = iter(running)
        next(batches), next(batches)
        state = running.state_dict()
    return {"state": state, "order": cases.sampler_digest(name, state)}


def advanced(iterator):
    for _ in range(runs.START, runs.STOP):
        next(iterator)
    return iterator


def loader_states(kind):
    """Each adapter's state, and the batches from there on. Checkpoints go into `golden/KIND/`."""
    import grain
    import orbax.checkpoint as ocp
    import tensorflow as tf

    from agnoload.adapters.tf import PlanState

    batches, folder = runs.batches(kind), new_path(kind).absolute()
    found = {"batches": runs.marks(batches[n] for n in range(runs.STOP, len(batches)))}
    found["plan"] = batches.plan.state(runs.STOP)
    for name, build in runs.TORCH_LOADERS.items():
        loader = build(kind)
        running = advanced(iter(loader))
        found[name] = loader.state_dict()
        assert runs.marks(running) == found["batches"]
    for name, build in runs.GRAIN_ITERATORS.items():
        running = advanced(build(kind))
        found[name] = running.get_state()
        assert runs.marks(running) == found["batches"]

    tf.train.Checkpoint(data=PlanState(batches.plan, runs.STOP)).write(f"{folder}/tf-plan-state")
    tf.train.Checkpoint(data=advanced(runs.tf_iterator(kind))).write(f"{folder}/tf-iterator")
    items = ocp.args.Composite(
        data=ocp.args.JsonSave(found["plan"]),
        iterator=grain.checkpoint.CheckpointSave(advanced(runs.grain_loader(kind))),
    )
    with ocp.CheckpointManager(folder / "orbax") as manager:
        manager.save(runs.STOP, args=items)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax asks only that it exists, and it named the writer's folder.

    found["trainer_state.json"], found["trainer inputs"] = trainer_state(runs.trainer, kind)
    return found


def trainer_state(build, kind):
    with tempfile.TemporaryDirectory() as output:
        trainer, seen = build(kind, output, save_steps=runs.STOP)
        trainer.train()
        state = Path(output, f"checkpoint-{runs.STOP}", "trainer_state.json")
        return json.loads(state.read_text()), runs.marks(seen[2 * runs.STOP :], ["input_ids"])


def newer_loader_states(kind):
    """`loader_states`, and those of the loaders that the first release lacked."""
    import orbax.checkpoint as ocp
    import tensorflow as tf

    from agnoload.adapters.jax.checkpoint import CheckpointSave
    from agnoload.adapters.tf import BatchesState

    found, batches, folder = loader_states(kind), runs.batches(kind), cases.GOLDEN.absolute() / kind
    found["Batches"] = batches.state(runs.STOP)
    tf.train.Checkpoint(data=BatchesState(batches, runs.STOP)).write(f"{folder}/tf-batches-state")
    loader = advanced(runs.jax_loader(kind))
    found["jax"] = loader.get_state()
    with ocp.CheckpointManager(folder / "orbax-jax") as manager:
        manager.save(runs.STOP, args=ocp.args.Composite(data=CheckpointSave(loader)))
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")
    found["mixin state"], found["mixin inputs"] = trainer_state(runs.mixin_trainer, kind)
    return found


def write_stores(folder):
    from agnoload.preparing import Corpus, prepare_on_beam

    def text(ids):
        return bytes(ids.tolist()).decode()

    def sharded(name, records, **fields):
        with tempfile.TemporaryDirectory() as scratch:
            for k in range(3):
                lines = (json.dumps(record) + "\n" for record in records[10 * k : 10 * k + 10])
                Path(scratch, f"{k}.jsonl").write_text("".join(lines))
            corpus = Corpus(scratch, **fields)
            prepare_on_beam(corpus, folder / f"{name}-sharded", tokenizer="bytes", shard_bytes=2000)

    for name in ("documents", "pairs", "speech"):
        ag.write_store(folder / name, stored.HELD[name])
    ag.write_store(folder / "answers", stored.ANSWERS, aligned={"loss_mask": "tokens"})
    for name in ("documents", "pairs"):
        records = [{key: text(ids) for key, ids in each.items()} for each in stored.HELD[name]]
        sharded(name, records, text={key: key for key in records[0]})
    halves = [(each["tokens"], each["loss_mask"]) for each in stored.ANSWERS]
    records = [{"q": text(ids[~mask]), "a": text(ids[mask])} for ids, mask in halves]
    sharded("answers", records, prompt="q", answer="a")


def write_files(folder):
    from tests.sources import writers  # The release's own.

    folder.mkdir(parents=True)
    write_stores(folder)
    tokens = [ids.astype(np.uint16) for ids in stored.ids(30, 15)]
    writers.write_indexed(folder / "megatron", tokens)
    writers.write_indexed(folder / "fairseq", tokens, "fairseq")
    writers.write_legacy_indexed(folder / "tntidx", [ids.astype(np.int32) for ids in tokens])
    writers.write_flat(folder / "flat.npy", np.concatenate(tokens), "npy")
    writers.write_flat(folder / "llmc.bin", np.concatenate(tokens), "llm.c")
    for k, part in enumerate([slice(18), slice(18, 30)]):
        writers.write_flat(folder / f"flat-{k}.bin", np.concatenate(tokens[part]))
        writers.write_arrow(folder / f"pairs-{k}.arrow", stored.PAIRS[part])
        writers.write_parquet(folder / f"pairs-{k}.parquet", stored.PAIRS[part])
        writers.write_json_lines(folder / f"pairs-{k}.jsonl", stored.PAIRS[part])
        writers.write_tfrecord(folder / f"pairs-{k}.tfrecord", stored.PAIRS[part])
        writers.write_array_record(folder / f"pairs-{k}.array_record", stored.PAIRS[part])
    writers.write_arrow(folder / "compressed.arrow", stored.PAIRS[:12], compression="zstd")
    lines = (folder / "pairs-0.jsonl").read_bytes()
    (folder / "compressed.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))


def source_facts(name):
    source = stored.SOURCES[name]()
    batches = stored.bucketed(source)
    facts = {"identity": source.identity, "data": batches.state(0).get("data")}
    return facts if "answers" in name else facts | {"batches": stored.digest_of_batches(batches)}


def stored_plan(name):
    changed = stored.batches_and_changed(name)[1]
    changed.plan.save(new_path(f"{stored.RELEASE}/{name}.plan"))
    facts = cases.facts_of(changed.plan, runs.STOP)
    return {"state": changed.state(runs.STOP), "batches": stored.digest_of_batches(changed)} | facts


def stored_sampler(name):
    running = stored.sampler(name)
    running.set_epoch(1)
    batches = iter(running)
    next(batches), next(batches)
    state, again = running.state_dict(), stored.sampler(name)
    again.load_state_dict(state)
    return {"state": state, "batches": stored.rest_of_two_epochs(again)}


def second_release():
    if not stored.FILES.exists():
        write_files(stored.FILES)
    extend("4c63ed1/sources", stored.SOURCES, source_facts)
    extend(
        "4c63ed1/batches", stored.BATCHES, lambda n: stored.digest_of_batches(stored.BATCHES[n]())
    )
    extend("4c63ed1/plans", stored.PLANS, stored_plan)
    extend("4c63ed1/samplers", stored.SAMPLERS, stored_sampler)
    extend("4c63ed1/loaders", [runs.STORED], newer_loader_states)


def first_release():
    extend("plans", cases.PLANS, lambda name: state_and_facts(cases.changed(name)))
    extend("saved_plans", cases.SAVED, saved_plan)
    extend("samplers", cases.SAMPLERS, sampler)
    megatron = cases.megatron_digests()
    extend("megatron", megatron, megatron.get)
    extend("loaders", runs.KINDS, loader_states)


def main():
    write = {"82ffa47d87dfa7b3": first_release, "98200e7d7e5c5d94": second_release}
    if source_hash() not in write:
        here = Path(ag.__file__).parent
        sys.exit(f"{here} is not commit 3a911eb or 4c63ed1. Put one of them on PYTHONPATH.")
    write[source_hash()]()


if __name__ == "__main__":
    main()
