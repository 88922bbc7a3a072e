"""The planner and the schedule, which are arithmetic and need no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotblocks import HotblocksError
from hotblocks.byte_sizes import format_size, parse_size
from hotblocks.memory.planner import make_plan, smallest_budget
from hotblocks.memory.plans import Manual, Sizes
from hotblocks.memory.schedule import Schedule
from hotblocks.options import Options

GIB = 2**30


def component(name, units, *, every_step=True, fixed=0, blocks=None):
    blocks = range(len(units)) if blocks is None else blocks
    return Sizes(name, every_step, sum(units) + fixed, fixed, tuple(units), tuple(blocks))


@st.composite
def pipelines(draw):
    components = []
    for name in "abcd"[: draw(st.integers(1, 4))]:
        units = draw(st.lists(st.sampled_from([1, 7, 40, 40, 40, 100, 260]), min_size=name == "a", max_size=12))
        blocks = [index for index, size in enumerate(units) if size >= 40 and draw(st.booleans())]
        components.append(
            component(name, units, every_step=draw(st.booleans()), fixed=draw(st.integers(0, 30)), blocks=blocks)
        )
    return components


@st.composite
def plans(draw):
    components = draw(pipelines())
    if draw(st.booleans()):
        least = smallest_budget(components)
        return make_plan(components, draw(st.integers(least, least + sum(c.total for c in components))), "cpu")
    manuals = st.builds(
        Manual, st.integers(0, 600), st.integers(1, 5), st.integers(0, 4), st.none() | st.integers(0, 600)
    )
    return make_plan(components, {c.name: draw(manuals) for c in components}, "cpu")


@settings(max_examples=500)
@given(plans(), st.data())
def test_any_call_order_stays_in_the_budget_and_finds_its_own_weights(plan, data):
    assert plan.budget is None or plan.weight_bytes <= plan.budget
    sizes = {unit: size for phase in plan.phases for unit, size in phase.sizes.items()}
    if not sizes:
        return
    # Runs in the natural order, as a model makes, between jumps, as guidance, ControlNets and caches cause.
    units = list(sizes)
    runs = data.draw(st.lists(st.tuples(st.integers(0, len(units) - 1), st.integers(1, 15)), max_size=12))
    schedule, memory = Schedule(plan.phases), [None] * plan.arena_bytes
    for unit in (units[(start + step) % len(units)] for start, length in runs for step in range(length)):
        if data.draw(st.integers(0, 20)) == 0:
            schedule.forget(unit)
        for load in schedule.enter(unit):
            assert 0 <= load.offset <= plan.arena_bytes - sizes[load.unit]
            memory[load.offset : load.offset + sizes[load.unit]] = [load.unit] * sizes[load.unit]
        # Every copy that starts while the unit runs has been applied, so none of them touched it.
        offset = schedule.offsets[unit]
        assert memory[offset : offset + sizes[unit]] == [unit] * sizes[unit]


@settings(max_examples=200)
@given(plans(), st.randoms(use_true_random=False))
def test_a_repeated_order_is_learnt_and_moves_only_what_streams(plan, random):
    for phase in plan.phases:
        order = random.sample(list(phase.sizes), len(phase.sizes))
        schedule = Schedule(plan.phases)
        for unit in order * 3:
            schedule.enter(unit)
        loads = [(unit, load.unit) for unit in order for load in schedule.enter(unit)]
        fetched = [fetched for _, fetched in loads]
        assert len(fetched) == len(set(fetched))
        assert not set(fetched) & set(phase.kept)
        if phase.slots > 1:
            assert all(running != fetched for running, fetched in loads), "a unit was fetched only once it was needed"


@settings(max_examples=200)
@given(pipelines())
def test_the_smallest_budget_works_and_one_byte_less_is_refused(components):
    least = smallest_budget(components)
    assert make_plan(components, least, "cpu").weight_bytes <= least
    with pytest.raises(HotblocksError, match=rf"smallest that works is {format_size(least)} \({least} bytes\)"):
        make_plan(components, least - 1, "cpu")


@given(pipelines(), st.integers(0, 100))
def test_what_fits_stays_resident(components, extra):
    assert not make_plan(components, sum(c.total for c in components) + extra, "cpu").streams


@given(st.integers(3, 80), st.data())
def test_kept_blocks_are_as_many_as_fit_and_evenly_spread(count, data):
    room = data.draw(st.integers(2, count - 1))
    (row,) = make_plan([component("a", [10] * count)], room * 10 + 9, "cpu").to_dict()["components"]
    kept = row["kept_blocks"]
    assert (len(kept), row["slots"]) == (room - 2, 2)
    gaps = [later - earlier for earlier, later in zip(kept, [*kept[1:], kept[0] + count], strict=True)] if kept else [0]
    assert max(gaps) - min(gaps) <= 1


def test_idle_components_give_their_budget_up():
    components = [component("text", [30] * 10, every_step=False), component("denoiser", [10] * 20)]
    text, denoiser = make_plan(components, 120, "cpu").to_dict()["components"]
    assert (len(text["kept_blocks"]), len(denoiser["kept_blocks"])) == (2, 10)


def test_a_denoiser_that_fits_beside_the_others_ring_is_resident():
    components = [component("text", [30] * 10, every_step=False), component("denoiser", [10] * 20)]
    assert [row["resident"] for row in make_plan(components, 260, "cpu").to_dict()["components"]] == [False, True]


def test_a_controlnet_shares_the_denoisers_phase():
    plan = make_plan([component("controlnet", [10] * 5), component("unet", [10] * 10)], 100, "cpu")
    assert plan.phase_of("controlnet") is plan.phase_of("unet")


def test_an_outsize_layer_is_kept_so_that_the_slots_can_be_small():
    (row,) = make_plan([component("a", [100, *[10] * 20], blocks=range(1, 21))], 150, "cpu").to_dict()["components"]
    assert (row["slots"], row["slot_bytes"]) == (2, 10)


def test_a_manual_plan_keeps_its_runs():
    plan = make_plan([component("a", [10] * 32)], {"a": Manual(169, 4, 4, most_bytes_ahead=35)}, "cpu")
    (row,) = plan.to_dict()["components"]
    assert row["kept_blocks"] == [*range(4), *range(8, 12), *range(16, 20), *range(24, 28)]
    assert (row["slots"], plan.weight_bytes) == (4, 200)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *((text, 8 * GIB) for text in ("8gib", "8GiB", "8G", " 8 Gi ", "8192MiB", "8\u00a0GiB", "8589934592", 8 * GIB)),
        ("8 GB", 8 * 10**9),
        (8e9, 8 * 10**9),
        ("0.5GiB", GIB // 2),
        (".5g", GIB // 2),
        ("50%", 500),
        ("12.5 %", 125),
        ("8 bytes", 8),
    ],
)
def test_sizes(text, count):
    assert parse_size(text, whole=1000) == count


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        *((memory, "ambiguous. Add a unit") for memory in ("8", 8, "0.5", 0.5, 0)),
        *((memory, "not an amount") for memory in ("", "lots", "-1GiB", "8 GiBs", "nan", True, [8], "9" * 5000)),
        ("1,5GB", "Use a point"),
        ("0%", "more than 0%"),
        ("150%", "at most 100%"),
    ],
)
def test_bad_sizes(memory, message):
    with pytest.raises(HotblocksError, match=message):
        Options.from_keywords({"memory": memory})


@given(st.integers(0, 2**45))
def test_a_printed_size_holds_what_it_stands_for(count):
    assert count <= parse_size(format_size(count)) <= count * 1.01
