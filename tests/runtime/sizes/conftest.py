import pytest


class Plans(list):
    """The plans that calls have made."""

    def forget(self):
        from tilewright.runtime.op import OPS

        self.clear()
        for op in OPS.values():
            op.run.__self__.__init__(op)


@pytest.fixture
def plans(monkeypatch):
    """Every op starts with an empty cache."""
    from tilewright.runtime import dispatch

    made, plan_for_range = Plans(), dispatch.plan_for_range

    def noting(*arguments):
        made.append(plan := plan_for_range(*arguments))
        return plan

    made.forget()
    monkeypatch.setattr(dispatch, "plan_for_range", noting)
    return made
