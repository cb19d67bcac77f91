"""Numbers in running text."""

MOST_DECIMALS = 12


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float | None, decimals: int = 1) -> str:
    """A share from 0 to 1, or blank for None. Only none reads as 0%, and only all as 100%."""
    if share is None:
        return ""
    while 0 < share < 1 and decimals < MOST_DECIMALS and round(100 * share, decimals) in (0, 100):
        decimals += 1
    return f"{share:.{decimals}%}"
