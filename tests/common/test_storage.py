import pytest

from warpsmith.agent.transcript import Round, Transcript
from warpsmith.common.storage import FolderError, Log


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log.jsonl", lambda line: line["n"], format=1)


@pytest.mark.parametrize(
    "ending", [b"", b"\n", b"\n\n", b"\r\n \r\n", b"\n  ", b'\n{"n": ', b"\n\0\0\xff"]
)
def test_a_log_goes_on_after_a_blank_or_torn_last_line(log, ending):
    log.path.write_bytes(b'{"n": 1}\n\n{"n": 2}' + ending)
    assert log.read() == [1, 2]
    log.append('{"n": 3}')
    assert log.read() == [1, 2, 3]


@pytest.mark.parametrize(
    "line, cause", [('{"n": ', "not JSON"), ("{}", "lacks 'n'"), ("[]", "list")]
)
def test_a_damaged_line_is_named(log, line, cause):
    log.path.write_text(f'{{"n": 1}}\n\n{line}\n{{"n": 2}}\n')
    with pytest.raises(FolderError, match=f"line 3 of .*{cause}"):
        log.read()
    faults = []
    assert log.read(faults.append) == [1, 2] and len(faults) == 1


@pytest.mark.parametrize(
    "line",
    [
        '{"type": "round", "round": "two", "system": "", "prompt": ""}',
        '{"type": "outcome", "round": 1, "ending": "submitted", "verdict": {"format": 1}}',
        '{"type": "remark"}',
    ],
)
def test_a_hand_edited_transcript_is_refused_at_its_line(log, line):
    Transcript(log.path).append(Round(round=1, system="", prompt=""))
    log.append(line)
    with pytest.raises(FolderError, match="line 2 of"):
        Transcript(log.path)
