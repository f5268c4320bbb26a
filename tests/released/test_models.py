"""The checkpoints and whole models that any release stored still open, and the same files are still written."""

import pickletools
import pkgutil
import re
import zipfile

import pytest
import torch
import transformers

import nibblemoe as nm
from tests.released import observe
from tests.released.observe import HERE, RELEASES, read

CHECKPOINTS = [(release, path.name) for release in RELEASES for path in sorted((HERE / release).glob("checkpoints/*"))]


def read_for_this_transformers(release, pattern):
    if not (HERE / release / (name := pattern.format(transformers.__version__))).exists():
        pytest.skip(f"needs a version of transformers that was recorded, and this is {transformers.__version__}")
    return read(release, name)


def assert_logits(model, wanted):
    """The last bits depend on the processor, and in 16 bits each rounding can pass them on."""
    got = observe.logits(model)
    assert got.dtype == wanted.dtype
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    assert errors.max() < (1e-5 if wanted.dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("release", "name"), CHECKPOINTS)
def test_a_checkpoint_opens_and_is_written_again_with_the_same_bytes(release, name, tmp_path):
    folder, stored = HERE / release / "checkpoints" / name, read(release, "checkpoints.pt")[name]
    assert_logits(nm.load_model(folder, dtype=torch.float32), stored["logits"])
    observe.quantize(HERE / release / "sources" / stored["source"], tmp_path / name, stored["options"])
    assert observe.file_digests(tmp_path / name) == observe.file_digests(folder)


@pytest.mark.parametrize("release", RELEASES)
def test_models_have_the_same_state_dicts_and_save_the_same_bytes(release, tmp_path):
    for name, stored in read_for_this_transformers(release, "fixtures-{}.json").items():
        assert observe.fixture_facts(name, tmp_path / name) == stored, name


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_models_open_whole(release, tmp_path):
    for name, stored in read_for_this_transformers(release, "models-{}.pt").items():
        model = stored["model"]
        assert observe.tensor_digests(model.state_dict()) == stored["state"]
        assert model.skipped_tensors == stored["skipped"]
        if "logits" in stored:
            assert_logits(model, stored["logits"])
            assert observe.saved_digests(model, tmp_path / name) == stored["saved"]
        else:
            with pytest.raises(RuntimeError, match="expert_parallel"):
                observe.logits(model)
        assert model.to("meta").device.type == "meta"
        homes = {module.device.type for path, module in model.named_modules() if path.endswith("experts.packed")}
        assert homes == {"cpu" if "offloaded" in name else "meta"}


@pytest.mark.parametrize("release", RELEASES)
def test_each_transformers_that_the_project_pins_is_recorded(release):
    """So that the two tests above are not skipped once a pin moves."""
    pins = [(HERE.parents[1] / f"requirements-{name}.txt").read_text() for name in ("dev", "transformers")]
    versions = [re.search(r"^transformers==(\S+)", text, re.M)[1] for text in pins]
    assert [version for version in versions if not (HERE / release / f"models-{version}.pt").exists()] == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_of_ours_in_a_pickle_resolves_under_any_transformers(release):
    names = set()
    for path in (HERE / release).glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            opcodes = pickletools.genops(archive.read(f"{path.stem}/data.pkl"))
        names |= {name for code, name, _ in opcodes if code.name == "GLOBAL" and name.startswith("nibblemoe.")}
    assert all(callable(pkgutil.resolve_name(name.replace(" ", ":"))) for name in names)
    assert {name.split()[1] for name in names} >= {
        *("_unpickle", "Fp4Experts", "Fp4Linear", "Fp4GroupedLinear", "ExpertsShard", "Whole", "Share", "Cut"),
        *("RoutedExperts", "Llama4Moe", "Fp4ModelLinear", "Fp8Linear", "CpuLinear", "Skipped", "PackedWeights"),
    }
