"""What a machine lacks for the soft NIC is said by name."""

import pytest

from stress.errors import CannotStart
from stress.softnic import build

NVSHMEM, NCCL = build.LIBRARIES["nvshmem"], build.LIBRARIES["nccl"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(library, *numbers):
        header = tmp_path / "include" / library.version_header.replace("*", "non_abi")
        header.parent.mkdir(parents=True, exist_ok=True)
        macros = zip(library.version_macros, numbers, strict=False)
        header.write_text("".join(f"#define {name} {number}\n" for name, number in macros))
        monkeypatch.setenv(library.variables[0], str(tmp_path))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return install


@pytest.mark.parametrize(("library", "numbers"), [(NVSHMEM, (3, 4, 5)), (NCCL, (2, 32, 7))])
def test_a_known_version_is_found(install, library, numbers):
    install(library, *numbers)
    assert build.find_headers(library).version == ".".join(map(str, numbers))


@pytest.mark.parametrize(
    ("library", "numbers", "said"),
    [
        (NVSHMEM, (3, 5, 19), "knows the structures of NVSHMEM 3.4 and 3.9, .* NVSHMEM 3.5.19"),
        (NCCL, (2, 31, 2), "knows the structures of NCCL 2.30 and 2.32, .* NCCL 2.31.2"),
        (NCCL, (), "NCCL of an unknown version"),
    ],
)
def test_an_unknown_layout_is_never_guessed(install, library, numbers, said):
    install(library, *numbers)
    with pytest.raises(CannotStart, match=said):
        build.stand_in(library)


def test_missing_headers_name_the_variable_to_set(tmp_path, monkeypatch):
    monkeypatch.setenv("EP_NVSHMEM_ROOT_DIR", str(tmp_path))
    with pytest.raises(CannotStart, match=r"needs NVSHMEM's headers.* Set NVSHMEM_DIR"):
        build.stand_in(NVSHMEM)


def test_a_missing_compiler_is_named(install, tmp_path, monkeypatch):
    install(NVSHMEM, 3, 4, 5)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CannotStart, match=f"there is no nvcc in {tmp_path}/bin"):
        build.stand_in(NVSHMEM)


def test_a_cache_that_cannot_be_written_says_how_to_move_it(install, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(CannotStart, match="XDG_CACHE_HOME moves that folder"):
        build.engine("sm_90")
