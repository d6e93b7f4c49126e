"""Are a load test's times true, and is its memory flat? python -m benchmarks.load_client"""

import sys

from benchmarks import mock_server
from benchmarks.common import heading, result_of

TTFT_MS, TOKENS, REQUESTS = 200, 32, 100_000


def load_test(url, *overrides):
    result = result_of(
        "workload=load_test", "optimization=server", f"optimization.url={url}", *overrides
    )
    assert result.status == "ok" and not result.metrics["failed_items"], (
        result.error or result.warnings
    )
    return result


def times():
    for concurrency, gap_ms in ((1, 20), (256, 20), (256, 10)):
        with mock_server.running(ttft_ms=TTFT_MS, gap_ms=gap_ms) as mock:
            given = (f"workload.concurrency={concurrency}", f"workload.new_tokens={TOKENS}")
            result = load_test(mock.url, *given, "timing.max_seconds=20")
            metrics, seen = result.metrics, mock.seen()
        print(
            f"concurrency {concurrency} ({seen['max_in_flight']} seen), {metrics['items']:,} "
            f"requests, {metrics['output_tokens_per_s']:,.0f} tokens/s:"
        )
        for name, planned in (("ttft_ms", TTFT_MS), ("inter_token_ms", gap_ms)):
            print(
                f"  {name} {metrics[name]:.2f}; planned {planned} ({metrics[name] - planned:+.2f}),"
                f" by the server's clock {seen[name]:.2f} ({metrics[name] - seen[name]:+.2f})"
            )
        for warning in result.warnings:
            print(f"  Warning: {warning}")


def memory():
    for requests, tokens in ((REQUESTS // 100, 4), (REQUESTS, 4), (REQUESTS, 64)):
        with mock_server.running(ttft_ms=0, gap_ms=0) as mock:
            given = (f"workload.requests={requests}", f"workload.new_tokens={tokens}")
            metrics = load_test(mock.url, *given, "workload.concurrency=64").metrics
        print(
            f"{metrics['items']:,} requests, {metrics['output_tokens']:,} tokens: the client's "
            f"peak is {metrics['client_peak_rss_bytes'] / 2**20:.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    heading()
    for part in sys.argv[1:] or ("times", "memory"):
        {"times": times, "memory": memory}[part]()
