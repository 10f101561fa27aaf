"""make tune, from a shortlist to a file of measurements. The clocks are the tests' own."""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
from generator import WORKLOADS, BuildError
from generator.compile.toolchain import toolchain_for
from generator.select import shipping
from generator.select.evidence import Evidence, Today
from generator.tune import prepare, shortlist
from tests.support.cubins import publish_kernels
from tests.support.saboteurs import ROW, Clock, HalfOutput, HalfSum, Stray, honest_kernels
from tilewright import registry
from tilewright.core.space import Space
from tilewright.hardware import GPUS
from tilewright.measure import timing, workload
from tilewright.measure.timing import Effort, Rotation, Stream
from tilewright.measure.tuning.campaign import Campaign
from tilewright.measure.tuning.shortlist import Contest
from tilewright.measure.tuning.worker import Job
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import measurements
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.measurements import Key, Result

OTHER_ROW = MatmulRow(m=32, n=64, k=128)


def job_for(folder, kernels, table, rows=(ROW,), **settings):
    publish_kernels(folder / "shortlist", kernels)
    names = [kernel.name for kernel in kernels]
    contests = [Contest("matmul", str(row), names, names[-1:]) for row in rows]
    shortlist.save_contests(folder / "shortlist", {kernels[0].arch.name: contests})
    return Job(
        shortlist.Saved(folder / "shortlist"),
        folder / "results",
        Effort(3, 1),
        clock=Clock(table),
        **settings,
    )


def key_of(row):
    return row.call().lower().problems[0].key


def tune(job, **limits):
    campaign = Campaign(job, **limits)
    campaign.run()
    return campaign


def stored(job):
    return measurements.load_gpu([job.folder], get_device(0).gpu)


def outcomes(job):
    results = stored(job).results
    return {key.variant: result.median_us if result.ok else result.outcome for key, result in results.items()}


def test_times_every_candidate_and_reports_the_models_loss(tmp_path, capsys):
    pick, winner, shipped = honest_kernels(3)
    table = {pick.name: 12.0, winner.name: 10.0, shipped.name: 15.0}
    job = job_for(tmp_path, [pick, winner, shipped], table)
    tune(job)
    assert outcomes(job) == table
    printed = capsys.readouterr().out
    assert "the model's pick took 1.200x" in printed
    assert "among the shipped variants took 1.500x" in printed
    assert f"{pick.name} lost to {winner.name}" in printed


def test_wrong_and_faulting_candidates_are_dropped_however_fast(tmp_path, hopper):
    (honest,), spoilt = honest_kernels(1), [kind.make() for kind in (HalfOutput, HalfSum, Stray)]
    table = {kernel.name: 1.0 for kernel in spoilt}
    job = job_for(tmp_path, [*spoilt, honest], table, rows=(ROW, OTHER_ROW))
    assert len(tune(job).dropped) == 3
    found = outcomes(job)
    assert found["matmul_halfoutput"] == "wrong: left 2048 of 4096 elements unwritten"
    assert "elements are wrong" in found["matmul_halfsum"]
    assert found["matmul_stray"] == "faulted with CUDA_ERROR_ILLEGAL_ADDRESS"

    evidence = Evidence(stored(job), [*spoilt, honest])
    assert evidence.failures.keys() == table.keys()
    winners = evidence.winners({honest.name, *table})
    assert [timing.variant for timing in winners.values()] == [honest.name] * 2


def test_a_hung_candidate_is_dropped_and_the_run_goes_on(tmp_path):
    hanging, honest = honest_kernels(2)
    job = job_for(tmp_path, [hanging, honest], {hanging.name: "hang"}, patience_seconds=5)
    tune(job)
    assert outcomes(job) == {hanging.name: "hung: no answer in 5 s", honest.name: 50.0}


@pytest.mark.parametrize("mishap", ["die", "out of memory"])
def test_the_machines_fault_condemns_no_variant(tmp_path, mishap):
    (kernel,) = honest_kernels(1)
    job = job_for(tmp_path, [kernel], {kernel.name: mishap})
    assert list(tune(job).skipped) == [f"matmul {ROW}"]
    assert outcomes(job) == {}


def test_a_row_too_large_for_the_gpu_is_skipped(tmp_path):
    kernels, huge = honest_kernels(1), MatmulRow(m=1 << 20, n=64, k=1 << 20)
    job = job_for(tmp_path, kernels, {}, rows=(huge, ROW))
    assert "OUT_OF_MEMORY" in tune(job).skipped[f"matmul {huge}"]
    assert outcomes(job) == {kernels[0].name: 50.0}


def test_a_stopped_run_resumes(tmp_path):
    (kernel,) = honest_kernels(1)
    job = job_for(tmp_path, [kernel], {kernel.name: 7.0})
    tune(job)
    job = job_for(tmp_path, [kernel], {kernel.name: 9.0}, rows=(ROW, OTHER_ROW))
    assert tune(job, seconds=0).pending == 1
    assert tune(job).pending == 0
    evidence = Evidence(stored(job), [kernel])
    assert sorted(times[kernel.name] for times in evidence.microseconds.values()) == [7.0, 9.0]


def test_a_file_in_format_1_keeps_its_lines_and_is_not_measured_again_where_it_matches(tmp_path):
    kernel, edited = honest_kernels(2)
    job, gpu = job_for(tmp_path, [kernel], {kernel.name: 9.0}, rows=(ROW, OTHER_ROW)), get_device(0).gpu
    source = Today().sources([kernel])[kernel.name].removeprefix("source:")
    job.folder.mkdir()
    (job.folder / stored(job).file_name).write_text(
        f"# tilewright measurements, format 1\n# gpu: {gpu.identity}\n# compute capability: 9.0\n"
        f"{key_of(ROW)}\t{kernel.name}\t{source}\t7.000\t0.100\tok\n"
        f"{key_of(ROW)}\t{edited.name}\t{'0' * 12}\t6.000\t0.100\tok\n"
    )
    before = stored(job).results
    tune(job)
    assert before.items() < stored(job).results.items()
    evidence = Evidence(stored(job), [kernel, edited])
    assert evidence.microseconds == {key_of(ROW): {kernel.name: 7.0}, key_of(OTHER_ROW): {kernel.name: 9.0}}
    assert evidence.stale == 1


def test_a_baseline_variant_that_failed_stops_the_build_until_tuning_has_seen_it_pass(tmp_path, monkeypatch):
    favourite, baseline = honest_kernels(2)
    space = Space(lambda arch: [(favourite,)], lambda arch: [(baseline,)])
    monkeypatch.setattr(registry, "spaces", lambda: {"matmul": space})
    monkeypatch.setattr(prepare, "FROM_SPACE", 1)
    monkeypatch.setattr(prepare, "FROM_SHIPPED", 0)
    (tmp_path / "w.csv").write_text("op,m,n,k\nmatmul,64,64,64\n")
    entries, arch = workload.read([tmp_path / "w.csv"]), baseline.arch
    job = Job(shortlist.Saved(tmp_path / "shortlist"), tmp_path / "results", Effort(3, 1), clock=Clock({}))
    known = stored(job)
    known.record(Key(key_of(ROW), baseline.name, "0" * 12), Result(outcome="hung"))
    known.save(job.folder)

    with pytest.raises(BuildError, match=f"{baseline.name} must ship, but hung on matmul .*`make tune`"):
        shipping.decide(arch, entries, [stored(job)])
    prepare.prepare({arch: get_device(0).gpu}, entries, job.folder, toolchain_for("13"), job.shortlist.folder)
    tune(job)
    assert baseline in shipping.decide(arch, entries, [stored(job)]).kernels


def test_code_that_has_failed_is_not_given_another_chance(tmp_path):
    (kernel,) = honest_kernels(1)
    job = job_for(tmp_path, [kernel], {})
    known = stored(job)
    known.record(Key(key_of(ROW), kernel.name, Today().codes([kernel])[kernel.name]), Result(outcome="hung"))
    known.save(job.folder)
    tune(job)
    assert outcomes(job) == {kernel.name: "hung"}


def test_says_what_to_do_without_a_shortlist(tmp_path):
    with pytest.raises(tw.Error, match="run `make shortlist`"):
        tune(Job(shortlist.Saved(tmp_path), tmp_path))


def test_the_shortlist_holds_the_models_best_and_the_best_shipped(tmp_path):
    (tmp_path / "w.csv").write_text("op,m,n,k\nmatmul,64,64,64\nmatmul,64,64,64\n")
    space, gpu = honest_kernels(100), get_device(0).gpu
    assert len(space) > prepare.FROM_SPACE
    (contest,) = prepare.contests_for(workload.read([tmp_path / "w.csv"]), space, space[-1:], gpu)
    assert contest.call() == ROW.call()
    assert set(contest.candidates) == {kernel.name for kernel in (*space[: prepare.FROM_SPACE], space[-1])}


def test_every_default_row_survives_the_shortlists_file():
    for entry in workload.read([WORKLOADS]):
        assert Contest(entry.op, str(entry.row), [], []).call() == entry.row.call()


def test_the_rotation_outgrows_l2_with_true_copies():
    device = get_device(0)
    with device.current():
        rotation = Rotation(MatmulRow(m=3, n=2048, k=4097).call(), device, Effort())
    case = rotation.case
    assert all(
        array._address % 256 == 0 for one in rotation.distinct for array in (*one.operands[:2], one.out)
    )
    nbytes = case.call.lower().problems[0].nbytes
    assert (len(rotation.distinct) - 1) * nbytes >= 2 * device.gpu.l2_bytes
    assert len(rotation.calls) % len(rotation.distinct) == 0
    assert len({arrays.operands[1]._address for arrays in rotation.distinct}) == len(rotation.distinct)
    for original, copy in zip(case.operands[:2], rotation.distinct[-1].operands, strict=False):
        assert copy._layout == original._layout
        assert np.array_equal(copy.numpy().view("u2"), original.numpy().view("u2"))


def test_a_sample_is_two_replays_of_every_call(emulator):
    device = get_device(0)
    with device.current():
        stream, rotation = Stream(), Rotation(ROW.call(), device, Effort(most_calls=3))
        graph = rotation.capture(stream)
        emulator.take_launches()
        assert stream.microseconds(graph.replay) > 0
    launches = len(tw.plan(tw.matmul, *rotation.case.operands[:2]).kernels)
    assert len(emulator.take_launches()) == 2 * 3 * launches
    outs = [arrays.out.numpy() for arrays in rotation.distinct]
    assert all(np.array_equal(out, outs[0]) for out in outs)


def test_rounds_take_turns_at_going_first():
    assert "".join(timing.interleave("abc", 3)) == "abcbcacab"


def test_one_outlier_moves_neither_median_nor_spread():
    assert timing.summarise([10, 11, 500, 12, 9])[:2] == (11, 2)


def test_a_shortlist_for_another_gpu_is_refused(tmp_path, hopper):
    job = job_for(tmp_path, honest_kernels(1), {})
    with pytest.raises(tw.Error, match="the shortlist is for sm_90a"):
        job.shortlist(dataclasses.replace(GPUS["h100"], capability=(8, 0)))
