import pytest

from nibblemoe.kernels.tuning.device import GPUS, H100, gpu_for


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        (80, set()),
        (87, set()),
        (89, {"fp8"}),
        (90, {"fp8", "pdl", "wgmma"}),
        (103, {"fp8", "pdl", "block_scaled_mma", "slow_mma"}),
        (110, {"fp8", "pdl"}),
        (121, {"fp8", "pdl", "block_scaled_mma"}),
    ],
)
def test_a_card_takes_the_record_of_its_generation(arch, features):
    gpu = gpu_for(arch, 48)
    assert (gpu.arch, gpu.num_sms) == (arch, 48)
    assert {name for name, value in vars(gpu).items() if value is True} == features


def test_the_h100_is_one_entry():
    assert gpu_for(90, 132) == GPUS[90] == H100
    assert [H100.across_sms(each) for each in H100.gemv_warps_per_sm] == [4800, 3500]
