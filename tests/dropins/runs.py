"""The jobs that each real trainer runs, in three launches: on two processes, one, and two."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml
from tokenizers import Tokenizer, models

import agnoload as ag

ROOT = Path(__file__).parent.parent.parent
EXAMPLE = str(ROOT / "examples/data.yaml")
KILLED_AT, RESUMED_AT = 7, 5

PACKED = {"planner": "pack", "max_tokens": 512, "row_length": 64}
CONFIGS = {
    "valid": {"source": "data/valid", "plan": PACKED},
    "chat": {"source": "data/chat", "plan": PACKED},
    # As in a bucket, no process knows the others' masks.
    "summed": {"source": "data/chat", "plan": PACKED, "batches": {"loss_counts": False}},
    "prompts": {"source": "data/prompts", "plan": {**PACKED, "shuffle": False}},
    "wrong_ids": {"source": "data/wrong_ids", "plan": {**PACKED, "shuffle": False}},
}


def changed(*changes, **plan):
    example = yaml.safe_load(Path(EXAMPLE).read_text())
    return example | {"plan": example["plan"] | plan, "changes": [*example["changes"], *changes]}


CONFIGS |= {
    "remixed": changed({"remix": {"at_step": 6, "weights": {"web": 0, "code": 1}}}),
    "edited": changed({"remix": {"at_step": 2, "weights": {"web": 0, "code": 1}}}),
    "remixed_later": changed({"remix": {"at_step": 10, "weights": {"web": 1, "code": 0}}}),
    "ramp": changed(max_tokens={0: 195, 4: 520}),
}


def examples_of(name):
    rng = np.random.default_rng(list(name.encode()))
    if name == "prompts":  # Step 1 has no target.
        return [{"tokens": np.arange(64), "loss_mask": np.full(64, n // 8 != 1)} for n in range(24)]
    lengths = rng.integers(2, 150 if name in ("web", "code") else 60, 61)
    examples = [{"tokens": (rng.integers(128) + np.arange(n)) % 128} for n in lengths]
    for example in examples if name in ("chat", "valid") else ():
        count = len(example["tokens"])
        example["loss_mask"] = np.arange(count) >= count // 2
    for example in examples[::4] if name == "wrong_ids" else ():
        example["tokens"][-1] = 5000
    return examples


def write_inputs(folder):
    for name in ("web", "code", "chat", "valid", "prompts", "wrong_ids"):
        ag.write_store(folder / "data" / name, examples_of(name))
    for name, config in CONFIGS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / "tokeniser").mkdir()
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokeniser/tokenizer.json"))


def job(name, data=EXAMPLE, settings=None, **options):
    usual = {"steps": 12, "rows": 8, "microbatches": 1, "folder": None, "settings": settings or {}}
    return {"name": name, "data": data, **usual, **options}


def launch(trainer, folder, jobs, count):
    """Run the jobs one after another, in `count` processes of the installed trainer."""
    installed = Path(os.environ["AGNOLOAD_TRAINERS"])
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "DECOUPLE_GCLOUD": "TRUE",
        "GCSFS_NO_TELEMETRY": "1",
        "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
        "WANDB_MODE": "disabled",
        "JAX_CACHE": str(installed / "jax-cache"),
    }
    command = [installed / "maxtext/bin/python", "-m", "tests.dropins.maxtext_host"]
    if trainer == "torchtitan":
        command = [sys.executable, "-m", "tests.dropins.torchtitan_rank"]
        environment["PYTHONPATH"] += f"{os.pathsep}{installed / 'torchtitan'}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listed = folder / f"from-{jobs[0]['name']}.json"
    output = listed.with_suffix(".txt")
    listed.write_text(json.dumps(jobs))
    with output.open("a") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        processes = [
            subprocess.Popen([*command, listed, *map(str, (rank, count, port))], **options)
            for rank in range(count)
        ]
    try:
        codes = [process.wait(1500) for process in processes]
    finally:
        for process in processes:
            process.kill()
    expected = -signal.SIGKILL if "killed_at" in jobs[-1] else 0
    assert codes == [expected] * count, output.read_text()[-6000:]


class Seen:
    """What all processes of one job noted, by step."""

    def __init__(self, folder, name):
        self.error, self.loss, self.eval_loss, self.targets = "", {}, {}, {}
        self.documents, self.eval_targets = defaultdict(list), defaultdict(int)
        logs = sorted(folder.glob(f"{name}.*.log"))
        assert logs, f"The job {name} noted nothing."
        for kind, value in (json.loads(x) for log in logs for x in log.read_text().splitlines()):
            if kind == "error":
                self.error = value
            elif kind in ("documents", "eval_targets"):
                getattr(self, kind)[value[0]] += value[1]
            else:
                getattr(self, kind)[value[0]] = value[1]
        self.documents = {step: sorted(found) for step, found in self.documents.items()}


# name: (settings of the trainer, what the refusal says)
REFUSED = {
    "maxtext": {
        "length": ({"max_target_length": 32}, "rows of 65 tokens, but max_target_length is 32"),
        "reuse": ({"reuse_example_batch": 1}, "Set reuse_example_batch=0"),
        "epochs": ({"num_epoch": 2}, "Set num_epoch=1"),
        "seed": ({"data_shuffle_seed": 1}, "the plan has a seed"),
        "rampup": (
            {
                "enable_rampup_batch_size": True,
                "per_device_batch_size_start": 2,
                "per_device_batch_size_increment": 2,
            },
            "Set enable_rampup_batch_size=False",
        ),
        "less_loaded": ({"expansion_factor_real_data": 0.5}, "would load 4 rows for steps of 8"),
        "no_eval_data": ({"eval_interval": 2}, "eval_interval=2, without data"),
        "unpacked": ({"packing": False}, "Set packing=True"),
        "segments": ({"max_segments_per_seq": 1}, "max_segments_per_seq=1, but a row can hold"),
        "no_mask": ({"sft_train_on_completion_only": True}, "the data has no loss mask"),
    },
    "torchtitan": {
        "part_of_a_row": (
            {"training.num_tokens_per_microbatch_per_dp_rank": 32},
            "=32 is no whole number of rows",
        ),
        "documents": ({"dataloader.max_num_documents": 8}, "max_num_documents=8, but"),
    },
}
# Settings under which the trainer loads, splits or orders the rows in other ways.
OTHER_LAYOUTS = {
    "maxtext": {
        "expanded": {
            "expansion_factor_real_data": 2,
            "per_device_batch_size": 1,
            "gradient_accumulation_steps": 2,
        },
        "tensor": {"ici_tensor_parallelism": 2, "ici_fsdp_parallelism": 2},
        "context": {"ici_context_parallelism": 2, "ici_fsdp_parallelism": 2},
    },
    "torchtitan": {
        "workers": {"dataloader.num_workers": 1, "dataloader.max_num_documents": 100},
    },
}


def run_jobs(trainer, folder):
    write_inputs(folder)
    is_maxtext = trainer == "maxtext"
    chat_steps = len(ag.from_config(CONFIGS["chat"] | {"source": str(folder / "data/chat")}))
    first = [
        job("unbroken", eval="valid.yaml"),
        job("chat", "chat.yaml", steps=chat_steps),
        job("summed", "summed.yaml", steps=chat_steps),
        job("prompts", "prompts.yaml", steps=3),
        job("ramp", "ramp.yaml", microbatches=2),
        *(job(name, settings=each, steps=3) for name, each in OTHER_LAYOUTS[trainer].items()),
        job("killed", folder="run", killed_at=KILLED_AT),
    ]
    if not is_maxtext:
        first.insert(1, job("tensor", settings={"parallelism.tensor_parallel_degree": 2}, steps=3))
    launch(trainer, folder, first, 2)
    for name in ("remix", "resize", "grow"):
        shutil.copytree(folder / "run", folder / name)
    hook = "get_first_step" if is_maxtext else "gradient_accumulation_steps"
    cut = {"eval_steps" if is_maxtext else "validator.steps": 1}
    second = [
        job("resumed", folder="run", eval="valid.yaml", microbatches=2),
        job("before_growing", folder="grow", steps=7),
        job("edited", "edited.yaml", folder="remix"),
        job("remixed", "remixed.yaml", folder="remix"),
        # Half a row for each device of MaxText's, which then loads rows that it does not train on.
        job("resized", folder="resize", rows=1, steps=7),
        job("resized_again", "remixed_later.yaml", folder="resize", rows=1),
        job("other_size", rows=4),
        job("too_long", steps=13),
        job("cut_short", settings=cut, eval="valid.yaml"),
        job("wrong_ids", "wrong_ids.yaml", steps=2),
        job("without_hook", without_hook=hook),
        *(job(name, settings=settings) for name, (settings, _) in REFUSED[trainer].items()),
    ]
    if is_maxtext:
        branch = {"load_full_state_path": str(folder / "run/checkpoints/4/items")}
        second += [
            job("branched", settings=branch, folder="branch"),
            job("new_data", "chat.yaml", branch, folder="stage", steps=7, flags=["--new-data"]),
        ]
    else:
        stage = {
            "checkpointer.initial_load_path": str(folder / "run/checkpoint/step-5"),
            "checkpointer.initial_load_model_only": False,
        }
        anew = stage | {"checkpointer.exclude_from_loading": ["dataloader"]}
        second += [
            job("branched", settings=stage, folder="branch"),
            job("new_data", "chat.yaml", anew, folder="stage", steps=7),
        ]
    launch(trainer, folder, second, 1)
    third = [job("grown", folder="grow")]
    launch(trainer, folder, third, 2)
    return {each["name"]: Seen(folder, each["name"]) for each in first + second + third}
