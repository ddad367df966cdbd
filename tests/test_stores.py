"""One suite for a local disk, S3 and GCS; and what happens when a store is slow, is out, or has two writers."""

import gzip
import hashlib
import os
import pickle
import random
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import raylm
from benchmarks.stand_ins import Proxy
from raylm.artifacts import metrics_log
from raylm.errors import StorageError, UserError
from raylm.storage import Place, lock, object_store, outages
from raylm.training import loop
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Hooks, Notice, Saved, Stepped
from tests.support import assert_same_weights, column, documents, prepared, results, sentences, small_units, write_jsonl

OFTEN = {"train.checkpoint_every": 2}


@pytest.fixture(params=["disk", "s3", "gcs"])
def folder(request, tmp_path):
    """An empty folder in each kind of store."""
    if request.param == "disk":
        return Place.of("store")
    return Place.of(request.getfixturevalue(request.param)(tmp_path.name))


def test_a_file_is_written_read_replaced_and_removed(folder):
    file = folder / "a b+ü.json.gz"  # Neither the odd characters nor the ending may change anything.
    assert not file.exists() and file.digest() is None
    with pytest.raises(FileNotFoundError):
        file.read()

    for content in (b"first", b"", b"second and longer"):
        file.write(content)
        assert file.read() == content and file.info().size == len(content)
        assert file.digest() == hashlib.sha256(content).hexdigest()
    assert (file.read_range(7, 3), file.read_range(-6, 4)) == (b"and", b"long")
    assert (file.read_range(11, 99), file.read_range(99, 1)) == (b"longer", b"")

    file.remove()
    file.remove()
    assert not file.exists()


def test_a_listing_has_the_subfolders(folder):
    for name in ("top", "one/x", "one/deep/y", "two/z", "one-more"):
        (folder / name).write(b"1")
    assert [child.name for child in folder.children()] == ["one", "one-more", "top", "two"]
    assert [child.is_folder() for child in folder.children()] == [True, False, False, True]
    files = [info.path.removeprefix(folder.path) for info in folder.listing(recursive=True) if info.is_file]
    assert files == ["/one-more", "/one/deep/y", "/one/x", "/top", "/two/z"]
    assert (folder / "absent").children() == []

    (folder / "one").remove()
    assert [child.name for child in folder.children()] == ["one-more", "top", "two"]


@pytest.mark.slow
def test_a_large_file_travels_whole_and_can_be_read_anywhere(folder, monkeypatch):
    monkeypatch.setattr(object_store, "MAX_QUEUED_BYTES", object_store.UPLOAD_BLOCK_BYTES)
    draw = random.Random(0)
    content = draw.randbytes(12_000_000)
    Path("source").write_bytes(content)
    expected_hash = hashlib.sha256(content).hexdigest()
    assert Place.of("source").copy_to(folder / "large") == expected_hash
    assert (folder / "large").copy_to(Place.of("back")) == expected_hash
    assert Path("back").read_bytes() == content

    with (folder / "large").open() as file:
        for _ in range(8):
            offset, length = draw.randrange(len(content)), draw.choice([1, 5000, 3_000_000])
            file.seek(offset)
            assert file.read(length) == content[offset : offset + length]


def test_a_write_that_fails_leaves_the_old_content(folder):
    (folder / "model/seal").write(b"old")
    with pytest.raises(ZeroDivisionError), (folder / "model/seal").writing() as file:
        file.write(b"new")
        raise ZeroDivisionError
    with pytest.raises(ZeroDivisionError), (folder / "model").publishing("seal") as draft:
        (draft / "seal").write_bytes(b"new")
        raise ZeroDivisionError
    assert [child.read() for child in (folder / "model").children()] == [b"old"]


def test_a_second_holder_is_refused_until_the_first_lets_go(folder):
    with lock.locked(folder) as fence:
        fence.check()
        assert lock.is_locked(folder)
        with pytest.raises(lock.Busy), lock.locked(folder):
            pass
    assert not lock.is_locked(folder)


@pytest.mark.parametrize("kind", [lock.Busy, lock.LeaseLost])
def test_a_locks_error_keeps_its_message_on_the_way_from_a_worker(kind):
    error = kind(Place.of("s3://bucket/run"))
    assert "s3://bucket/run" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_corpus_gives_the_same_data_from_any_store(folder):
    texts = sentences(60)
    Path("b.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("b.jsonl", texts[30:])).read_bytes()))
    Place.of(write_jsonl("a.jsonl", texts[:30])).copy_to(folder / "corpus/a.jsonl")
    Place.of("b.jsonl.gz").copy_to(folder / "corpus/deep/b.jsonl.gz")
    with small_units(1000):
        remote = prepared(str(folder / "corpus"), cache_dir=str(folder / "cache"))
        local = prepared(["a.jsonl", "b.jsonl.gz"])
    assert documents(local) == texts and remote.identity == local.identity


@pytest.mark.slow
def test_a_run_stops_resumes_and_prunes(workshop, folder):
    changes = OFTEN | {"run.dir": str(folder / "run"), "data.cache_dir": str(folder / "cache")}
    run = workshop.train(changes=changes, stop_at=7)
    (run.checkpoints.of(7).place / "__0_0.distcp").write(b"torn")
    workshop.train(changes=changes)
    assert "its __0_0.distcp is damaged" in workshop.events[0].text and workshop.events[1].step == 6
    assert [checkpoint.step for checkpoint in run.checkpoints.all()] == [8, 10, 12]
    assert results(run) == results(workshop.trained())
    assert_same_weights(run.final, workshop.trained().final)
    assert raylm.load(str(run.checkpoints.of(12).place)).logits("the").equal(raylm.load(run).logits("the"))


@pytest.mark.slow
def test_64_mb_of_gzip_take_few_requests(proxy):
    content = gzip.compress(random.Random(0).randbytes(64_000_000), compresslevel=0)
    Place.of(proxy.behind("requests/big.gz")).write(content)
    with Place.of(proxy.store("requests/big.gz")).open() as raw, gzip.open(raw) as file:
        assert sum(len(block) for block in iter(lambda: file.read(1 << 20), b"")) == 64_000_000
    assert len(proxy.requests) <= 12


def test_a_resume_downloads_each_part_once(workshop, proxy):
    changes = {"run.dir": proxy.store("once/run"), "train.eval_every": 0}
    workshop.train(changes=changes, stop_at=3)
    proxy.requests.clear()
    workshop.train(changes=changes, stop_at=4)
    downloads = [it for it in proxy.requests if it.method == "GET" and it.path.endswith("step-3/__0_0.distcp")]
    assert len(downloads) == 1


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("known", "outage", "survives"), [(True, 600, True), (True, 1000, False), (False, 60, False)])
def test_an_outage_of_ten_minutes_is_waited_out_but_a_wrong_address_is_not(monkeypatch, known, outage, survives):
    clock = FakeClock()
    monkeypatch.setattr(outages, "time", clock)
    monkeypatch.setattr(outages, "_stores_that_answered", {"store"} if known else set())
    attempts = []

    def request():
        attempts.append(clock.now)
        if clock.now < outage:
            raise outages.Outage("503")
        return "answer"

    if survives:
        assert outages.patiently("store", request) == "answer"
        assert clock.now < outage + outages.MAX_DELAY_SECONDS and len(attempts) < 100
    else:
        with pytest.raises(outages.Outage):
            outages.patiently("store", request)
        assert clock.now == pytest.approx(900 if known else 10)


def test_a_wrong_patience_is_rejected_before_any_outage(monkeypatch):
    monkeypatch.setenv(outages.PATIENCE_VARIABLE, "15m")
    with pytest.raises(UserError, match="15m is not valid"):
        outages.patiently("store", lambda: "answer")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_run_outlives_an_outage_that_is_longer_than_the_clients_own_retries(workshop, request, store):
    with Proxy(request.getfixturevalue(store)) as proxy:
        job = workshop.job(changes={"run.dir": proxy.store("outage/run")})
        job.run.open(job)
        events = []

        def listen(event):
            events.append(event)
            if event == Saved(4):
                proxy.fail_for(9)

        assert loop.train(job, ProcessGroup(), Hooks(listen))
        assert proxy.refused > 1
        assert [event.step for event in events if isinstance(event, Stepped)] == list(range(1, 13))
        assert_same_weights(job.run.final, workshop.trained().final)
        assert results(job.run) == results(workshop.trained())


def test_refused_credentials_and_a_missing_bucket_are_not_waited_out(proxy):
    file = Place.of(proxy.store("refused/file"))
    file.write(b"1")
    with pytest.raises(UserError, match="no such bucket"):
        file.at("other-bucket/file").write(b"1")
    proxy.refusal = lambda method, path: 403
    with pytest.raises(UserError, match="refused this machine's credentials"):
        file.read()


def test_a_refused_read_is_not_taken_for_damage(workshop, proxy):
    run = workshop.train(changes={"run.dir": proxy.store("refused/run")}, stop_at=4)
    proxy.refusal = lambda method, path: 403 if path.endswith("manifest.json") and method != "DELETE" else None
    with pytest.raises(UserError, match="refused"):
        run.checkpoints.prune(newest=4, keep=1)
    proxy.refusal = lambda method, path: None
    assert run.checkpoints.of(4).fault() is None


@pytest.mark.slow
def test_sharded_workers_start_from_and_test_a_remote_model(workshop, s3):
    changes = {"train.precision": "fp64", "data.test_fraction": 0.1, "train.steps": 4}
    source = workshop.train(changes=changes | {"run.dir": s3("remote/source"), "train.parallel": "fsdp"}, workers=2)
    expected = workshop.train(changes=changes)
    assert source.report["test"] == pytest.approx(expected.report["test"])

    origin = str(source.checkpoints.of(4).place)
    tuned = workshop.train(changes=changes | {"train.init_from": origin, "train.parallel": "fsdp"}, workers=3)
    assert_same_weights(tuned.final, workshop.train(changes=changes | {"train.init_from": expected.final}).final, 1e-8)


def test_a_lost_upload_of_the_metrics_never_ends_a_run(workshop, s3, monkeypatch):
    monkeypatch.setattr(metrics_log, "UPLOAD_SECONDS", 0)
    write = Place.write

    def write_all_but_metrics(self, content):
        if self.name == "metrics.jsonl" and content:
            raise StorageError("Cannot write it.")
        write(self, content)

    monkeypatch.setattr(Place, "write", write_all_but_metrics)
    run = workshop.train(changes={"run.dir": s3("lost-metrics/run")})
    assert run.is_completed and column(run) == []
    assert any(isinstance(event, Notice) and "could not be uploaded" in event.text for event in workshop.events)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.2)


def lease_of(host, clock_offset=0):
    return {"token": "theirs", "host": host, "pid": 2**22 + 1, "renewed": time.time() + clock_offset}


@pytest.mark.slow
@pytest.mark.parametrize(("host", "clock_offset"), [(socket.gethostname(), 0), ("another", 3600)])
def test_a_dead_holders_lease_is_taken_whatever_its_clock_said(s3, short_leases, host, clock_offset):
    folder = Place.of(s3(f"locks/dead-{clock_offset}"))
    (folder / lock.LOCK).write_json(lease_of(host, clock_offset))
    with lock.locked(folder):
        assert (folder / lock.LOCK).read_json()["pid"] == os.getpid()


def test_a_lease_that_this_process_could_not_release_expires(s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 1.0)
    folder = Place.of(s3("locks/left"))
    (folder / lock.LOCK).write_json(lease_of(socket.gethostname(), -3600) | {"pid": os.getpid()})
    assert not lock.is_locked(folder, wait=False)
    with lock.locked(folder) as fence:
        fence.check()


def test_the_lock_file_of_a_folder_that_was_copied_from_a_disk_is_no_lease(s3):
    with lock.locked(Place.of("run")):
        pass
    folder = Place.of(s3("locks/copied"))
    (Place.of("run") / lock.LOCK).copy_to(folder / lock.LOCK)
    assert not lock.is_locked(folder)
    with lock.locked(folder) as fence:
        fence.check()


def test_a_live_holders_lease_is_left_alone_even_if_its_clock_is_an_hour_behind(s3, short_leases):
    folder = Place.of(s3("locks/live"))
    (folder / lock.LOCK).write_json(lease_of("another", -3600))
    renewal = threading.Timer(0.4, lambda: (folder / lock.LOCK).write_json(lease_of("another", -3600)))
    renewal.start()
    with pytest.raises(lock.Busy), lock.locked(folder):
        pass
    renewal.join()


@pytest.mark.slow
def test_a_holder_that_was_replaced_writes_nothing_more(workshop, s3, short_leases):
    job = workshop.job(changes={"run.dir": s3("locks/replaced")})
    lease = job.run.place / lock.LOCK
    state = SimpleNamespace(files=None)

    def files():
        return {info.path: info.size for info in job.run.place.listing(recursive=True) if info.is_file}

    def take_over(event):
        if event == Saved(4):
            for _ in range(2):  # A renewal that was on its way may land after the first write.
                lease.write_json(lease_of("another"))
                time.sleep(0.15)
            state.files = files()

    with lock.locked(job.run.place) as fence:
        job.run.open(job)
        with pytest.raises(lock.LeaseLost, match="Another process took over"):
            loop.train(replace(job, fence=fence), ProcessGroup(), Hooks(take_over))
        time.sleep(0.5)
    assert files() == state.files and lease.read_json()["token"] == "theirs"


@pytest.mark.slow
def test_rays_own_result_opens_a_run_whose_checkpoints_were_pruned(workshop):
    from ray.train import Result

    run = workshop.train(changes=OFTEN | {"train.keep_checkpoints": 1})
    result = Result.from_path(run.path)
    assert result.checkpoint.path == run.checkpoints.of(12).place.path
    assert result.metrics == run.metrics[-1]


@pytest.mark.slow
def test_a_wrong_endpoint_is_not_waited_for_because_its_buckets_namesake_answered(s3, monkeypatch):
    reachable = Place.of(s3("file"))
    assert not reachable.exists()
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(outages, "warn", pytest.fail)  # It announces a long wait.
    wrong = Place(reachable.path, "s3", "endpoint_override=127.0.0.1:9&scheme=http&region=us-east-1")
    with pytest.raises(StorageError, match="Cannot reach"):
        wrong.exists()
