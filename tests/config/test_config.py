"""Config validation errors, and the completeness of the config reference."""

from itertools import chain

import pytest
import xgboost
from simulator import ROOT, Project

from foldproof.config import Config, learners, load_config
from foldproof.config.sections import CostSettings
from foldproof.exceptions import UsageError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"label_delay": None}}, r'\[data\] label_delay is missing.*"0d" is valid'),
        ({"data": {"label_delay": 7}}, r'label_delay: 7 is not a duration.*"7d"'),
        ({"data": {"lable": "x"}}, "Did you mean 'label'"),
        ({"splits": {"test": "7d"}}, "Did you mean 'split'"),
        ({"split": {"test": "0d"}}, 'at least "1d"'),
        ({"data": {"timezone": "Europe/Berlim"}}, "Did you mean 'Europe/Berlin'"),
        ({"data": {"features": ["event"]}}, "is the label"),
        ({"archive": {"path": "ftp://host/archive"}}, 'a URL like "s3://bucket/prefix"'),
        ({"archive": {"promotion": "manual"}}, "belongs at the top of the file"),
        ({"imbalance": {"ratio": [0.1, 2]}}, "2 is not a ratio"),
        ({"imbalance": {"strategies": ["smoet"]}}, "Did you mean 'smote'"),
        ({"model": {"max_dept": 3}}, "Did you mean 'max_depth'"),
        ({"model": {"scale_pos_weight": 3}}, "class_weight"),
    ],
)
def test_invalid_setting_error_names_location_and_fix(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(Project(tmp_path).set(**settings).config)


def test_invalid_toml_error_names_line(tmp_path):
    (tmp_path / "foldproof.toml").write_text('name = "a"\n[data\n')
    with pytest.raises(UsageError, match="line 2"):
        load_config(tmp_path)


def test_xgboost_settings_are_xgboost_parameters():
    assert set(learners.SETTINGS["xgboost"]) - {"seed"} <= set(xgboost.XGBClassifier().get_params())


def test_every_setting_is_documented():
    reference = (ROOT / "docs" / "config.md").read_text()
    sections = [field.annotation for field in Config.model_fields.values()]
    names = [name for section in sections for name in getattr(section, "model_fields", ())]
    assert len(names) > 20
    names += [*chain.from_iterable(learners.SETTINGS.values()), *CostSettings.model_fields]
    assert [name for name in names if f"`{name}" not in reference] == []
