"""Makes what a server says safe to show and to store."""

from runner.system.redact import scrub


def quoted(said: object, limit: int = 200) -> str:
    """Returns one line with no secret, in which a control character is spelled out, as \\x1b."""
    line = " ".join(scrub(str(said)).split())
    if len(line) > limit:
        line = line[:limit] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
