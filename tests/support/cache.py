"""A look into a model's cache."""

from llamacore import Context


def token_bytes(model, **options):
    return Context(model, **options)._state.sequence.page_tables[0][0]


def used_bytes(model):
    return model._runtime.engine.core.cache_bytes_used


def busy_bytes(model):
    """What is left when the idle prefixes are evicted."""
    while model._runtime.scheduler.idle.prefixes.evict():
        pass
    return used_bytes(model)


def record_steps(model, hold=lambda: None):
    """Returns a list that gains, for each step, the number of tokens of each of its jobs.

    No step starts before `hold` returns.
    """
    steps, scheduler = [], model._runtime.scheduler

    def recording(shares, own):
        hold()
        steps.append([share.count + len(share.draft) for share in shares])
        type(scheduler)._run(scheduler, shares, own)

    def recording_alone(state, ids, outputs):
        hold()
        rows = type(scheduler)._run_alone(scheduler, state, ids, outputs)
        steps.append([len(ids)])
        return rows

    scheduler._run, scheduler._run_alone = recording, recording_alone
    return steps
