"""A child's output reaches its log, and does not pile up on the host."""

import asyncio
import os
import tempfile

from titan_elastic.agent.log_copier import LogCopier


def test_all_is_copied_also_to_a_log_that_was_deleted_and_little_is_kept(tmp_path):
    log, lines = tmp_path / "logs" / "rank.log", b"a line\n" * 2_000_000

    async def copy(output):
        output.write(b"before it had a rank\n")
        copier = LogCopier(output, log, print)
        while not log.exists():
            await asyncio.sleep(0.01)
        log.unlink()
        output.write(lines)
        await copier.finish()
        await copier._has_ended.wait()

    with tempfile.TemporaryFile(buffering=0) as output:
        asyncio.run(copy(output))
        assert os.fstat(output.fileno()).st_blocks * 512 < len(lines) / 4
        assert os.pread(output.fileno(), 7, output.tell() - 7) == b"a line\n"
    assert log.read_bytes() == lines
