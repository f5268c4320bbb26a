import pytest
import torch

from tests.cli.conftest import tiny  # noqa: F401


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """2,100 of the tiny model's words, whose ids are all below 60."""
    words = torch.randint(54, (2100,), generator=torch.Generator().manual_seed(0)).tolist()
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(" ".join(f"w{word}" for word in words))
    return file
