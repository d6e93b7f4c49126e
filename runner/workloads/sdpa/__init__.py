"""How fast scaled dot-product attention is by itself, kernel by kernel."""

from dataclasses import dataclass

from runner.channel import Channel
from runner.errors import RefusedError, UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Share
from runner.session import Session
from runner.workloads.timed import TimedCall, TimedWorkload


@dataclass(frozen=True)
class Sdpa(TimedWorkload):
    batch_size: Count
    input_tokens: Count
    heads: Count
    head_dim: Count
    causal: bool
    padding_share: Share

    libraries = ("torch",)
    columns = ("flops_per_s", "latency_p50_ms", "max_abs_error")

    @property
    def real_tokens(self) -> int:
        """The tokens of each row that are not padding, which is on the right."""
        return self.input_tokens - round(self.input_tokens * self.padding_share)

    @property
    def flops(self) -> int:
        """Two products of 2 x head_dim for each pair of tokens that the mask lets through."""
        real = self.real_tokens
        pairs = real * (real + 1) // 2 if self.causal else real**2
        return 4 * self.batch_size * self.heads * self.head_dim * pairs

    def check(self, job: Job) -> None:
        if job.model.name:
            raise RefusedError("workload=sdpa runs no model. Unset it, or use workload=forward.")
        if not self.real_tokens:
            raise RefusedError("Padding would fill each row. Lower workload.padding_share.")

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(*self.timed_call(job, session))

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        if job.precision.quantized or job.precision.autocast:
            raise UnsupportedError("Attention kernels take plain floats. Use fp32, fp16 or bf16.")
        if not job.optimization.is_default:
            raise UnsupportedError("A kernel runs by itself here. Unset optimization.")
        return TimedCall(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    from runner.workloads.sdpa import kernel  # imports torch

    assert isinstance(job.workload, Sdpa)
    return kernel.measure(job, channel, job.workload)
