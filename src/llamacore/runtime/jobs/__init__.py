"""The kinds of work that the scheduler batches. Only this package changes a job's state.

Whichever thread holds the engine lock works on a job, and may be interrupted anywhere, so each method can be
called again. The job's owner, who may not hold the lock, calls only `cancel`, `accept`, `prepare_draft`
and `sample`.
"""

from llamacore.runtime.jobs.decode import DecodeJob, Decoding
from llamacore.runtime.jobs.job import Job
from llamacore.runtime.jobs.prefill import HiddenStatesJob, PrefillJob
from llamacore.runtime.jobs.processed import LogitsProcessor, ProcessedJob

__all__ = ["DecodeJob", "Decoding", "HiddenStatesJob", "Job", "LogitsProcessor", "PrefillJob", "ProcessedJob"]
