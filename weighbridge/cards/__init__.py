"""Model cards: the section that a report supports, and the metadata that the Hub reads."""
