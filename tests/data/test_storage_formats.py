import numpy as np
import pandas as pd

import tinyforest


def test_model_hash_is_independent_of_storage_format(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.normal(50, 5, (40_000, 3)).round(3), columns=["a", "b", "c"])
    log.insert(0, "millis", 10 * log.index)
    log.to_csv(tmp_path / "whole.csv", index=False)
    log.to_parquet(tmp_path / "whole.parquet")
    log[:25_000].to_csv(tmp_path / "first.csv.gz", index=False, sep=";", decimal=",")
    rest = log[25_000:][["c", "millis", "b", "a"]].to_csv(index=False)
    (tmp_path / "second.csv").write_text("Booting\n" + rest.replace("\n", "\nbrown-out\n", 3), newline="")

    inputs = [log, *([tmp_path / name] for name in ("whole.csv", "whole.parquet"))]
    inputs.append([tmp_path / "first.csv.gz", tmp_path / "second.csv"])
    assert len({tinyforest.train(data, trees=10).hash for data in inputs}) == 1
    assert tinyforest.train(log[1:], trees=10).hash != tinyforest.train(log, trees=10).hash
