"""Text from files that we did not write, made safe to show."""


def printable(text: str) -> str:
    """Control characters as escapes, so that no name can move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
