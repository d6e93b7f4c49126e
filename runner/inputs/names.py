"""The usual names of columns."""

# A column of an earlier group wins over one of a later group.
TEXTS = (
    {"text", "texts", "prompt", "prompts"},
    {"body", "comment", "comments", "comment_text", "content", "input", "message", "question"}
    | {"review", "reviews", "review_text", "sentence", "sentences", "tweet"},
    {"feedback", "instruction", "query"},
)
ALL_TEXTS = set().union(*TEXTS)
PAIRS = (
    *(("query", "passage"), ("query", "document"), ("query", "text"), ("question", "context")),
    *(("premise", "hypothesis"), ("sentence1", "sentence2"), ("text", "text_pair")),
)
# Alpaca's names, and then Dolly's.
INSTRUCTIONS = (("instruction", "input", "output"), ("instruction", "context", "response"))
LAYOUTS = [{names[0], names[-1]} for names in (*PAIRS, *INSTRUCTIONS)]
# Of the labels or the reference answers, by the kind of input.
ANSWERS = {
    "pair": ("answers", "answer"),
    "image": ("label", "class", "category"),
    "audio": ("transcription", "transcript", "sentence", "text", "reference"),
    "image_chat": ("answers", "answer", "reference", "response", "output", "caption"),
}


def fold(name: str) -> str:
    """Lower case, with underscores for white space."""
    return "_".join(name.casefold().split())


def is_known_header(folded: set[str]) -> bool:
    return bool(folded & ALL_TEXTS) or any(folded >= layout for layout in LAYOUTS)
