import random

import gguf
import pytest

from weighbridge.storage.containers.gguf import read_gguf


@pytest.mark.parametrize("seed", range(6))
def test_a_vocabulary_reads_as_the_library_wrote_it(tmp_path, seed):
    rng = random.Random(seed)
    odd = [b"", b"\0", b"a\0", b"\0" * 7, b"\3" + b"\0" * 7 + b"abc", b"x" * 256, b"x" * 300, b"\xe2\x96"]
    tokens = [
        rng.choice(odd) if rng.random() < 0.002 * (seed % 3) else f"\u2581t{index}".encode()
        for index in range(rng.randrange(1000, 30_000))
    ]
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_array("tokens", tokens)
    writer.add_array("merges", ["a b"] * 1000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = read_gguf(tmp_path / "model.gguf").metadata
    assert [token.encode("utf-8", "surrogateescape") for token in metadata["tokens"]] == tokens
    assert metadata["merges"] == ["a b"] * 1000
