"""Copying a rank's log to the console."""

import asyncio

from run_folders import each_obstacle

from titan_elastic.controller.log_tail import following


@each_obstacle
def test_a_ranks_log_is_copied_once_it_is_a_file(tmp_path, capsys, obstruct):
    log = tmp_path / "rank.log"
    obstruct(log)

    async def follow():
        async with following([log]):
            await asyncio.sleep(0)
            log.rename(tmp_path / "gone")
            log.write_text("hello\n")

    asyncio.run(follow())
    assert capsys.readouterr().out == "[rank] hello\n"
