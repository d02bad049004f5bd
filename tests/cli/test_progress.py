import contextvars

from tokengraft.cli.terminal import Pace
from tokengraft.pipeline.system.progress import listener, parts, track


def heard(work):
    states, context = [], contextvars.copy_context()
    context.run(listener.set, lambda *state: states.append(state))
    context.run(work)
    return states


def test_the_loops_of_a_step_fill_one_bar_by_their_costs():
    def work():
        reading, writing = parts(1, 3)
        with reading:
            list(track("ab", "reading"))
        with writing:
            for part in parts(2, 1, nested=True):
                with part:
                    list(track("a", "writing"))

    assert [state[3] for state in heard(work)] == [0, 0.125, 0.25, 0.25, 0.75, 0.75, 1]


def test_the_time_left_is_the_steps_and_one_loop_claims_none():
    def work():
        with parts(1, nested=True)[0]:
            list(track(range(9), "merging"))

    pace = Pace()
    assert not any("left" in pace.describe(now, *state) for now, state in enumerate(heard(work)))
    pace.describe(100, "reading", 0, 2, 0.0)
    assert pace.describe(110, "reading", 2, 2, 0.25) == "reading, 25%, 30.0 s left"
