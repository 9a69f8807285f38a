from infermeter._driver.lane import Lane, Other
from infermeter._driver.poller import Events

def read_lanes(news: Events, lanes: dict[int, Lane], offset: int, low: int, high: int, /) -> list[Other]: ...
