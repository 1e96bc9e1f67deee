"""Writes the goldens that are missing from `golden/`. It never changes one that is there.

It runs only under the first release, commit 3a911eb, with that tree ahead on the path:

    git worktree add ../release 3a911eb
    PYTHONPATH=../release python tests/compatibility/write_goldens.py

The script's own folder is on the path too, which is how it finds the cases.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import cases
import runs

import agnoload as ag

RELEASE = "3a911eb"
RELEASE_SOURCE = "82ffa47d87dfa7b3"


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

    with tempfile.TemporaryDirectory() as output:
        trainer, seen = runs.trainer(kind, output, save_steps=runs.STOP)
        trainer.train()
        state = Path(output, f"checkpoint-{runs.STOP}", "trainer_state.json")
        found["trainer_state.json"] = json.loads(state.read_text())
        found["trainer inputs"] = runs.marks(seen[2 * runs.STOP :], ["input_ids"])
    return found


def main():
    if source_hash() != RELEASE_SOURCE:
        sys.exit(f"{Path(ag.__file__).parent} is not commit {RELEASE}. Put that on PYTHONPATH.")
    cases.GOLDEN.mkdir(exist_ok=True)
    extend("plans", cases.PLANS, lambda name: state_and_facts(cases.changed(name)))
    extend("saved_plans", cases.SAVED, saved_plan)
    extend("samplers", cases.SAMPLERS, sampler)
    megatron = cases.megatron_digests()
    extend("megatron", megatron, megatron.get)
    extend("loaders", runs.KINDS, loader_states)


if __name__ == "__main__":
    main()
