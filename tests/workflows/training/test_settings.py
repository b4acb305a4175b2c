"""The presets, and the command-line flag of every setting."""

import numpy as np
import pytest

import tomolens
from support.cohort import (
    CISTM_ONLY,
    HOLD_OUT,
    TEST_BACKBONE,
    create_job,
    read_run_metrics,
    read_run_outputs,
    read_run_predictions,
    write_cohort_table,
)
from tomolens.cli.main import main
from tomolens.cli.parser import build_parser
from tomolens.cli.setting_flags import get_explicit_settings
from tomolens.core.errors import TrainingError
from tomolens.models.settings import PAPER_BACKBONES
from tomolens.workflows.training.job import Job, TrainingData, read_job
from tomolens.workflows.training.readiness import check
from tomolens.workflows.training.settings import PRESETS


def flatten_settings(settings):
    values = {}
    for name, value in settings.model_dump().items():
        values |= (
            {f"{name}.{key}": item for key, item in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return values


def format_flags(values):
    arguments = []
    for name, value in values.items():
        flag = name.lower().replace(".", "-").replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            items = value if isinstance(value, tuple | list) else ["none" if value is None else value]
            arguments += [f"--{flag}", *map(str, items)]
    return arguments


@pytest.mark.parametrize(("base_preset", "expected_preset"), [("quick", "paper"), ("paper", "best")])
def test_every_setting_has_flag(base_preset, expected_preset):
    values = flatten_settings(PRESETS[expected_preset])
    explicit = get_explicit_settings(
        build_parser("train").parse_args(["train", "--out", "run", *format_flags(values)])
    )
    assert set(explicit) == set(values)
    assert PRESETS[base_preset].changed(explicit) == PRESETS[expected_preset]


@pytest.mark.parametrize("changes", [{"fusion.epochs": 0}, {"fusion.epoks": 3}, {"with_fusion": "perhaps"}])
def test_invalid_setting_is_named(changes):
    with pytest.raises(TrainingError, match=next(iter(changes))):
        PRESETS["quick"].changed(changes)


@pytest.mark.slow
def test_commands_train_repeat_from_saved_settings_and_evaluate(rows, unseen_patient_rows, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    job = create_job(rows, first, CISTM_ONLY | HOLD_OUT | {"name": "mine", "seed": 7})
    assert (
        main(
            [
                "train",
                "--boxes",
                str(job.data.tables[0]),
                "--out",
                str(first),
                *format_flags(flatten_settings(job.settings)),
            ]
        )
        == 0
    )
    assert read_run_metrics(first)["headline"] in capsys.readouterr().out
    assert read_job(first) == job

    repeat_command = ["train", "--settings", str(first), "--out", str(second)]
    assert [main(repeat_command), main(repeat_command), main([*repeat_command, "--overwrite"])] == [0, 1, 0]
    assert read_run_outputs(second) == read_run_outputs(first)

    table = write_cohort_table(unseen_patient_rows, tmp_path / "unseen.csv")
    assert (
        main(["evaluate", "--boxes", str(table), "--model", str(first), "--out", str(tmp_path / "new")]) == 0
    )
    assert read_run_metrics(tmp_path / "new")["headline"] in capsys.readouterr().out
    assert len(read_run_predictions(tmp_path / "new")) == 24


def test_paper_preset_has_published_values():
    backbones = ("alexnet", "resnet50", "efficientnet", "ghostnet", "coatnet", "densenet121")
    expected = {
        "quality.backbone": "convnext_tiny.fb_in1k",
        "quality.frozen": False,
        "quality.recipe": "paper",
        "quality.patches": 25,
        "quality.patch_px": 224,
        "quality.slices": 50,
        "quality.copies": 1,
        "quality.leave_out": (),
        "quality.epochs": 50,
        "quality.learning_rate": 1e-4,
        "crop.size_px": 224,
        "crop.context": 1,
        "crop.shape": "box",
        "tuning.share": 0,
        "fusion.backbones": tuple(PAPER_BACKBONES[name] for name in backbones),
        "fusion.frozen": False,
        "fusion.mode": "sum",
        "fusion.quality_weight": 1,
        "fusion.aggregate": "median",
        "fusion.neighbours": 0,
        "fusion.balance": "flips",
        "fusion.random_flips": False,
        "fusion.dropout": 0,
        "fusion.epochs": 50,
        "fusion.batch": 8,
        "fusion.learning_rate": 1e-4,
        "cistm.slices": 20,
        "cistm.canvas": (767, 695),
        "cistm.spacing_mm": 0.1,
        "cistm.outline": True,
        "cistm.search": True,
        "cistm.paired_views": False,
        **dict.fromkeys(("with_quality", "with_fusion", "with_cistm"), True),
        "random_start": False,
    }
    values = flatten_settings(PRESETS["paper"])
    assert {name: values[name] for name in expected} == expected


@pytest.mark.slow
def test_reduced_paper_preset_trains(volume_rows, tmp_path):
    from tomolens.workflows.training.run import train

    reductions = {
        "random_start": True,
        "crop.size_px": 32,
        "quality.backbone": TEST_BACKBONE,
        "quality.patches": 2,
        "quality.patch_px": 32,
        "quality.epochs": 1,
        "fusion.backbones": [TEST_BACKBONE, "test_efficientnet", "test_convnext"],
        "fusion.epochs": 2,
        "cistm.slices": 3,
        "cistm.canvas": (40, 40),
        "cistm.max_rounds": 1,
    }
    data = TrainingData(tables=(write_cohort_table(volume_rows[::2], tmp_path / "lesions.csv"),))
    metrics = train(
        Job(data=data, settings=PRESETS["paper"].changed(reductions | HOLD_OUT), out=tmp_path / "run")
    )
    by_kind = metrics["tomoqa"]["by_distortion"]
    assert {kind: group["images"] for kind, group in by_kind.items()} == {
        "clean": 4,
        "blur": 4,
        "gamma": 8,
        "speckle": 4,
    }
    predictions = read_run_predictions(tmp_path / "run")
    members = predictions.filter(like="member:")
    assert members.shape == (4, 3)
    assert np.allclose(predictions["fusion"], members.median(axis=1))
    assert np.allclose(predictions["fusion_mean"], members.mean(axis=1))
    assert not np.allclose(predictions["fusion"], predictions["fusion_mean"])
    assert tomolens.load_model(tmp_path / "run").cistm.settings.slices == 3


def test_settings_file_may_omit_any_field(tmp_path):
    (tmp_path / "mine.json").write_text('{"settings": {"fusion": {"epochs": 7}}}')
    assert read_job(tmp_path / "mine.json").settings == PRESETS["best"].changed({"fusion.epochs": 7})


@pytest.mark.slow
def test_best_preset_halves_tuning_fraction_for_small_cohort(shared_data, tmp_path):
    tiny = {"random_start": True, "with_quality": False, "fusion.backbones": ["test_resnet"]}
    data = TrainingData(tables=[shared_data / "dbt-slices" / "lesions.csv"])
    readiness = check(Job(data=data, settings=PRESETS["best"].changed(tiny), out=tmp_path))
    assert not readiness.errors
    assert any(warning.startswith("16 patients") for warning in readiness.warnings)
    assert any("--tuning-share" in warning for warning in readiness.warnings)
