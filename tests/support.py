"""Small corpora, tiny settings, and runs on several processes without Ray."""

import hashlib
import itertools
import json
import multiprocessing
import random
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from benchmarks.stand_ins import free_port as free_port
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.settings.section import nest
from raylm.training.events import Hooks, Started, Stepped

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
MODELS = {
    "gpt": {"style": "llama", "width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_width": 48, "dropout": 0.1},
    "moe": {
        "width": 32,
        "layers": 2,
        "dense_layers": 1,
        "heads": 2,
        "mlp_width": 48,
        "expert_width": 16,
        "experts": 3,
        "kv_rank": 12,
        "plain_head_size": 8,
        "rotary_head_size": 4,
        "value_head_size": 8,
        "rotation_steps": 3,
    },
    "denoiser": {"width": 32, "layers": 2, "heads": 4},
    "rwkv7": {"width": 32, "layers": 2, "head_size": 16},
    "srcn": {"columns": 6, "neurons": 16, "partners": 3, "width": 16, "mlp_width": 48, "window": 8, "substeps": 3},
}
FAMILIES = list(MODELS)


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs {path} from the folder of real corpora beside the checkout")
    return SHARED / path


@contextmanager
def needing_the_hub():
    try:
        yield
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")


def sentences(count, seed=0):
    """Documents of very unequal length, with regularities that a tiny model learns in seconds."""
    draw = random.Random(seed)
    who, does = ["the cat", "a dog", "my bird", "that fox"], ["sees", "chases", "likes", "follows"]

    def sentence():
        return f"{draw.choice(who)} {draw.choice(does)} {draw.choice(who)}."

    return [f"{number} " + " ".join(sentence() for _ in range(draw.choice([1, 1, 2, 5]))) for number in range(count)]


def write_jsonl(path, documents, field="text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({field: text}, ensure_ascii=False) + "\n" for text in documents)
    Path(path).write_text("".join(lines), encoding="utf-8")
    return str(path)


def weights(folder):
    """A model folder's weights as the safetensors library reads them, or a checkpoint's as torch's own tools do."""
    from safetensors.torch import load

    from raylm.storage import Place

    file = Place.of(str(folder)) / "model.safetensors"
    return load(file.read()) if file.exists() else checkpoint_tensors(folder, "model/")


def checkpoint_tensors(folder, prefix):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(str(folder), file.name)
        tensors = torch.load(file.name, weights_only=True)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_same_weights(one, other, tolerance=0.0):
    import torch

    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def results(run):
    """A run's records without what depends on a clock."""
    return [{key: value for key, value in record.items() if not key.startswith("perf/")} for record in run.metrics]


def column(run, key="train/loss"):
    return [record[key] for record in run.metrics if key in record]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


# If DDP held the last reference to a gloo group, the group's destructor would hang: it waits for its threads while
# it holds the GIL, which they need. So the groups are kept here.
_groups = []


def work(job, rank=0, size=1, rendezvous=None, stop_at=None, ranks_per_node=4):
    """Run one rank of a job. Return a hash of its weights and state, and the events that it emitted."""
    import torch
    import torch.distributed as dist

    from raylm.training import hardware, loop, step
    from raylm.training.distributed import ProcessGroup
    from raylm.training.sharded import is_sharded

    events, train_steps = [], []
    build = step.TrainStep.__init__

    def remember(self, *arguments):
        train_steps.append(self)
        build(self, *arguments)

    def should_stop():  # The loop asks this before it emits the event of the step that just ended.
        done = [event.step for event in events if isinstance(event, Started | Stepped)]
        return stop_at is not None and bool(done) and done[-1] + 1 >= stop_at

    device = hardware.local_device(job.config.cluster.device)
    device = torch.device("cuda", rank) if device.type == "cuda" else device
    process_group = ProcessGroup(device, rank, size, node=f"node-{rank // ranks_per_node}")
    if size > 1:
        process_group.connect(str(rendezvous), timeout=300)
    try:
        with patch.object(step.TrainStep, "__init__", remember):
            loop.train(job, process_group, Hooks(events.append, should_stop))
        tensors = [*train_steps[0].model.state_dict().values(), *train_steps[0].state.values()]
        tensors = [tensor.full_tensor() if is_sharded(tensor) else tensor for tensor in tensors]
    finally:
        if size > 1:
            _groups.append(dist.group.WORLD)
            dist.destroy_process_group()
        if size > 1 and job.config.train.parallel == "fsdp":
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            _clear_sharding_prop_cache()  # It would hand this run's device mesh to the next run in this process.
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest(), events


class Workshop:
    """One corpus, cache and pool of processes for a whole test session."""

    def __init__(self, folder):
        self.folder = folder
        self.corpus = write_jsonl(folder / "corpus.jsonl", sentences(120))
        self.numbers = itertools.count()
        self.pool = None
        self.finished = {}
        self.events = []

    def settings(self, family="gpt", changes=None):
        """Twelve steps of seven sequences, which neither two nor three ranks can split evenly."""
        values = {
            "model": {"family": family, **MODELS.get(family, {})},
            "data": {"path": self.corpus, "tokenizer": "char", "seq_len": 24, "validation_fraction": 0.1},
            "train": {"steps": 12, "batch_size": 7, "micro_batch_size": 2, "log_every": 1, "eval_every": 4},
            "optim": {"lr": 0.003, "warmup": 2},
            "cluster": {"workers": 0},
            "data.cache_dir": str(self.folder / "cache"),
            "train.sample_every": 0,
            "run.dir": str(self.folder / f"run-{next(self.numbers)}"),
        }
        return recipe.parse([values, changes or {}])

    def config(self, family="gpt", changes=None):
        return recipe.with_absolute_paths(Config.checked(nest(self.settings(family, changes))))

    def recipe_file(self, family="gpt", changes=None, name="recipe.yaml"):
        Path(name).write_text(self.config(family, changes).to_yaml())
        return str(Path(name).absolute())

    def job(self, family="gpt", changes=None):
        builder = JobBuilder.of(self.config(family, changes))
        return builder.job("test", builder.prepare(map, "test"))

    def train(self, family="gpt", changes=None, workers=1, stop_at=None, run=None):
        """Train, or go on with `run`, under real DDP over gloo. The replicas must end up equal."""
        job = self.job(family, (changes or {}) | ({"run.dir": run.path} if run else {}))
        return self.train_job(job, workers, stop_at)

    def train_job(self, job, workers=1, stop_at=None, ranks_per_node=4):
        job.run.open(job)
        if workers == 1:
            _, self.events = work(job, stop_at=stop_at)
            return job.run
        self.pool = self.pool or ProcessPoolExecutor(4, multiprocessing.get_context("spawn"))
        arguments = (workers, self.folder / f"rendezvous-{next(self.numbers)}", stop_at, ranks_per_node)
        futures = [self.pool.submit(work, job, rank, *arguments) for rank in range(workers)]
        replicas, events = zip(*(future.result(timeout=300) for future in futures), strict=True)
        assert len(set(replicas)) == 1
        self.events = events[0]
        return job.run

    def trained(self, family="gpt", changes=None, workers=1):
        """A finished run that tests share, and so must not change."""
        key = json.dumps([family, changes, workers], sort_keys=True)
        if key not in self.finished:
            self.finished[key] = self.train(family, changes, workers)
        return self.finished[key]

    def close(self):
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(capsys, *words):
    from raylm.cli import main

    capsys.readouterr()
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as exit:
        main([str(word) for word in words])
    signal.signal(signal.SIGTERM, handler)
    return Result(exit.value.code or 0, *capsys.readouterr())


def random_model(family="gpt", vocab_size=50, seq_len=24, dtype=None, **changes):
    """In evaluation mode, and with no parameter at a value (0 or 1) that could hide a mistake."""
    import torch

    from raylm.models.blueprint import Blueprint
    from raylm.settings.families import parse_model_settings
    from raylm.vocabulary import Vocabulary

    settings = parse_model_settings({"family": family} | MODELS[family] | changes)
    model = Blueprint(settings, Vocabulary(vocab_size, vocab_size - 1), seq_len).build()
    draw = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        tensor += torch.randn(tensor.shape, generator=draw) * (0.3 if name == "strengths" else 0.1)
    return model.to(dtype).eval()


def random_ids(rows, length, vocab_size=50):
    import torch

    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(2))


def prepared(path, mapper=map, **settings):
    """A data set of bytes with nothing held out, unless the settings say otherwise."""
    from raylm.data.build.prepare import prepare

    values = {"path": path, "tokenizer": "byte", "validation_fraction": 0} | settings
    return prepare(recipe.with_absolute_paths(Config.checked({"data": values})).data, mapper)


def stream(dataset, split="train"):
    """A split's ids, read as another program would."""
    import pyarrow as pa

    files = sorted(Path(dataset.path, split).glob("*.arrow"))
    return [id for file in files for row in pa.ipc.open_file(file).read_all()["tokens"].to_pylist() for id in row]


def documents(dataset, split="train"):
    ids, end = stream(dataset, split), dataset.vocabulary.end_id
    ends = [-1, *(index for index, id in enumerate(ids) if id == end)]
    assert ends[-1] == len(ids) - 1 and len(ends) - 1 == dataset.totals(split)["documents"]
    return [dataset.tokenizer.decode(ids[start + 1 : stop]) for start, stop in itertools.pairwise(ends)]


@contextmanager
def small_units(size, block=None):
    """Work units, read blocks and pieces of so few bytes that a small file has many."""
    from raylm.data.read import decoding, units
    from raylm.data.read.formats import text

    with (
        patch.object(units, "UNIT_BYTES", size),
        patch.object(decoding, "BLOCK_BYTES", block or decoding.BLOCK_BYTES),
        patch.object(text, "PIECE_CHARACTERS", block or text.PIECE_CHARACTERS),
    ):
        yield
