import io

import pytest
from stress.triage.diagnose.diagnosis import examine


@pytest.fixture(scope="session")
def case_of():
    def examined(*logs):
        data = (log.encode() if isinstance(log, str) else log for log in logs)
        return examine(*map(io.BytesIO, data))

    return examined


@pytest.fixture(scope="session")
def diagnose(case_of):
    return lambda *lines: case_of("\n".join(lines) + "\n").diagnosis
