import asyncio

import pytest
from fake_launch import Launch


@pytest.fixture
def launch(tmp_path):
    launches = []

    def launch(on_cluster=False, **changes):
        launches.append(Launch(runner.get_loop(), tmp_path, on_cluster, **changes))
        return launches[-1]

    with asyncio.Runner() as runner:
        yield launch
    for each in launches:
        each.log.close()
        assert "the status may be wrong" not in str(each.logged("warning"))
