import pytest

from nibblemoe.generation.positions import max_positions


def rope(kind, factor, original=None, key="rope_type"):
    return {key: kind, "factor": factor} | ({"original_max_position_embeddings": original} if original else {})


@pytest.mark.parametrize(
    ("stated", "scaling", "expected"),
    [
        (32768, None, 32768),
        (40960, rope("yarn", 4.0, 32768), 131072),  # as Qwen3's card says to stretch it
        (163840, rope("yarn", 40, 4096, "type"), 163840),  # DeepSeek-V3
        (4096, rope("yarn", 4), 16384),
        (4096, rope("yarn", None, 1024), 4096),
        (4096, rope("linear", 2.5), 10240),
        (4096, rope("dynamic", 2), 8192),
        (131072, rope("llama3", 32, 8192), 131072),
        (131072, rope("longrope", 32, 4096), 131072),
        (4096, {"full_attention": rope("yarn", 8, 4096), "sliding_attention": {"rope_type": "default"}}, 32768),
        (4096, {"full_attention": None}, 4096),
        *((none, rope("linear", 2), None) for none in (None, 0, -1, "many", float("inf"))),
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_the_limit(stated, scaling, expected, key):
    assert max_positions({"max_position_embeddings": stated, key: scaling}) == expected


def test_other_names_for_it():
    assert [max_positions(config) for config in ({"max_seq_len": 7}, {"model_max_length": 9}, {})] == [7, 9, None]
