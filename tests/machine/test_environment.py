import ctypes

import pytest

from stress.machine.environment import effective_environment, is_secret


@pytest.mark.parametrize(
    "entry",
    [
        *(
            "HF_TOKEN=x",
            "AWS_SECRET_ACCESS_KEY=x",
            "AWS_ACCESS_KEY_ID=x",
            "PGPASSWORD=x",
            "apiKey=x",
        ),
        *("REDIS_PW=x", "HOOK=https://host/send?key=x"),
        *("RAY_AUTH_TOKEN=x", "MYSQL_PWD=x", "PIP_INDEX_URL=https://me:pw@index/simple"),
        'RAY_JOB_CONFIG_JSON_ENV_VAR={"env_vars": {"HF_TOKEN": "x"}}',
        "EXTRA=-----BEGIN RSA PRIVATE KEY-----",
    ],
)
def test_secrets(entry):
    assert is_secret(*entry.split("=", 1))


@pytest.mark.parametrize(
    "entry",
    [
        *(
            "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=128",
            "NCCL_IB_PKEY=1",
            "PWD=/w",
            "PATH=/bin",
        ),
        *("NVSHMEM_QP_DEPTH=1024", "TOKENIZERS_PARALLELISM=false", "RAY_ADDRESS=http://head:8265"),
    ],
)
def test_settings_that_only_look_like_secrets(entry):
    assert not is_secret(*entry.split("=", 1))


def test_what_a_c_library_sets_is_seen():
    libc = ctypes.CDLL(None)
    libc.setenv(b"EPSTRESS_SET_FROM_C", b"a=b", 1)
    try:
        assert effective_environment()["EPSTRESS_SET_FROM_C"] == "a=b"
    finally:
        libc.unsetenv(b"EPSTRESS_SET_FROM_C")
