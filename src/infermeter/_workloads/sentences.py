"""Plain English sentences. A speech model stumbles or runs on when it is given random words."""

import random

_PARTS = [
    part.split(",")
    for part in (
        "My neighbour,The young doctor,Our teacher,An old sailor,Her brother,The night nurse,A tired farmer,The baker",
        "carried,painted,found,ordered,repaired,borrowed,noticed,delivered,dropped,opened,photographed,sold",
        "a wooden box,the blue bicycle,two heavy baskets,a small radio,the broken clock,warm blankets,a long table",
        "near the station,behind the library,at the market,beside the river,in the garden,outside the museum",
        "this morning,last winter,before dinner,on Monday,after the storm,late at night,early in spring,yesterday",
    )
]


def sentences(words: int, rng: random.Random) -> str:
    said: list[str] = []
    while len(said) < words:
        said += (" ".join(map(rng.choice, _PARTS)) + ".").split()
    return " ".join(said[:words]).removesuffix(".") + "."
